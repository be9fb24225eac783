"""What existing ONNX files hold, and which part each plays in the layout of the hub's generative models."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from torchparity.backends.onnx import attention, reading
from torchparity.common.errors import UsageError

PAST, BRANCH = "past_key_values", "use_cache_branch"
KEEP = ("num_logits_to_keep", "logits_to_keep")
_CACHE = re.compile(rf"{PAST}|past\.\d+\.|past_(conv|ssm|recurrent)\.")
ENCODER_INPUTS = ("input_ids", "attention_mask", "input_features", "input_values", "pixel_values")
DECODER_INPUTS = (
    "input_ids", "decoder_input_ids", "attention_mask", "decoder_attention_mask", "position_ids", "cache_position",
    "encoder_hidden_states", "encoder_attention_mask", BRANCH, *KEEP,
)  # fmt: skip
_ENCODER, _FIRST = "encoder_model", "decoder_model"
_WITH_CACHE = ("decoder_model_merged", "decoder_with_past_model", "model", _FIRST)  # in order of preference
_NAME = re.compile(rf"({'|'.join([*_WITH_CACHE, _ENCODER])})(.*)")  # a file's part, and its ending
_INTEGER_PRODUCTS = {"MatMulInteger", "ConvInteger", "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "QGemm"}
_INTEGER_PRODUCTS |= {"QLinearMatMul", "QLinearConv", "QAttention", "QuantizeLinear"}
_QUANTISED = _INTEGER_PRODUCTS | {"DequantizeLinear", "MatMulNBits", "MatMulBnb4", "GatherBlockQuantized"}


@dataclass(frozen=True)
class Outline:
    """A file without its weights."""

    inputs: dict[str, list[int | None] | None]  # Each has its shape, where the file gives one.
    free_dims: dict[str, dict[int, str]]  # the names of the sizes that are None there
    outputs: list[str]
    operators: frozenset[str]
    weight_files: list[Path]
    attention: attention.Attention
    half_types: frozenset[str]  # float16 or bfloat16, if any of its values are
    was_widened: bool  # It was made from a float16 graph, and stores nodes of that in float32.
    is_traced: bool  # It has no branch on a value, and is not from the dynamo exporter, which refuses to freeze one.

    @property
    def cache(self) -> list[str]:
        return [name for name in self.inputs if _CACHE.match(name)]

    @property
    def is_quantised(self) -> bool:
        return bool(self.operators & _QUANTISED)

    @property
    def has_integer_products(self) -> bool:
        return bool(self.operators & _INTEGER_PRODUCTS)


def present_of(name: str) -> str:
    """The output that feeds an input of the cache.

    Example:
        >>> present_of("past_key_values.0.key"), present_of("past_conv.1"), present_of("past.1.conv")
        ('present.0.key', 'present_conv.1', 'present.1.conv')
    """
    return re.sub(rf"^({PAST}|past)", "present", name)


def kind_of(name: str) -> str:
    """What an input of the cache holds, as transformers calls it."""
    if "conv" in name:
        return "conv_states"
    if "ssm" in name or "recurrent" in name:
        return "recurrent_states"
    return "values" if name.endswith("value") else "keys"


def outline(path: Path) -> Outline:
    return _outline(path, path.stat().st_mtime_ns, path.stat().st_size)


@functools.cache
def _outline(path: Path, *_version: int) -> Outline:
    import onnx
    from torchparity.backends.onnx.half.types import half_types_in, was_widened

    try:
        model = reading.load(path, with_external_data=False)
        weight_files = {reading.weight_file(path, tensor) for tensor in reading.external_tensors(model.graph)}
    except Exception:  # It is damaged, and the runtime says how.
        model, weight_files = onnx.ModelProto(), set()
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer}
    kinds = {value.name: value.type.tensor_type for value in graph.input if value.name not in weights}
    is_from_dynamo = any(entry.key.startswith("pkg.torch.") for node in graph.node for entry in node.metadata_props)
    return Outline(
        {n: [d.dim_value if d.dim_value > 0 else None for d in t.shape.dim] or None for n, t in kinds.items()},
        {n: {i: d.dim_param for i, d in enumerate(t.shape.dim) if d.dim_value <= 0} for n, t in kinds.items()},
        [value.name for value in graph.output],
        frozenset(node.op_type for each in reading.graphs(graph) for node in each.node),
        sorted(weight_files),
        attention.of(graph),
        half_types_in(model),
        was_widened(model),
        not (is_from_dynamo or model.functions or reading.branches_on_values(graph, set(kinds))),
    )


@dataclass(frozen=True)
class Layout:
    first: Path  # the decoder for the first step, which may be `later` itself
    later: Path
    encoder: Path | None = None

    @property
    def files(self) -> list[Path]:
        return list(dict.fromkeys(filter(None, (self.later, self.first, self.encoder))))


def _files_in(folder: Path) -> list[Path]:
    return [*folder.glob("*.onnx"), *folder.glob("*.ort")]


def _takes_source(file: Outline) -> bool:
    return any("encoder" in name for name in file.inputs)


def partners(path: Path) -> list[str]:
    """The names of the files beside it that ``find`` may need."""
    parts, file = _NAME.fullmatch(path.name), outline(path)
    stems = [_ENCODER] if _takes_source(file) else []
    if parts and parts[1] == _WITH_CACHE[1]:
        stems.append(_FIRST)
    return [stem + (parts[2] if parts else ".onnx") for stem in stems] if file.cache else []


def find(path: Path) -> Layout:
    """``path`` is a folder, or one of the files, whose partners have the same ending, such as ``_quantized``."""
    folder = (path if _files_in(path) else path / "onnx") if path.is_dir() else path.parent
    usual = ".ort" if {file.suffix for file in _files_in(folder)} == {".ort"} else ".onnx"
    parts = None if path.is_dir() else _NAME.fullmatch(path.name)

    def named(stem: str) -> Path:
        return folder / (stem + (parts[2] if parts else usual))

    candidates = [] if path.is_dir() else [path]
    candidates += [named(stem) for stem in _WITH_CACHE if path.is_dir() or (parts and parts[1] in (_ENCODER, _FIRST))]
    later = next((file for file in candidates if file.is_file() and outline(file).cache), None)
    if later is None:
        there = ", ".join(sorted(file.name for file in _files_in(folder))) or "no ONNX file"
        what = f"{path} holds {there}" if path.is_dir() else f"{path} has no input named {PAST}.*"
        raise UsageError(
            f"--generate needs a decoder that takes a cache, but {what}. The usual names are "
            + ", ".join(named(stem).name for stem in _WITH_CACHE[:3])
        )
    file = outline(later)
    needs_first = _takes_source(file) and BRANCH not in file.inputs and any(".encoder." in name for name in file.cache)
    has_first = later == named(_WITH_CACHE[1]) and named(_FIRST).is_file()
    layout = Layout(
        named(_FIRST) if needs_first or has_first else later, later, named(_ENCODER) if _takes_source(file) else None
    )
    for missing in (each for each in layout.files if not each.is_file()):
        raise UsageError(f"{later} needs {missing.name} beside it, which is missing")
    _check_names(layout)
    return layout


def _check_names(layout: Layout) -> None:
    for path in layout.files:
        file, known = outline(path), ENCODER_INPUTS if path == layout.encoder else DECODER_INPUTS
        for name in (name for name in file.inputs if name not in (*known, *file.cache)):
            raise UsageError(f"{path} has the unknown input {name!r}; the known ones are {', '.join(known)}, {PAST}.*")
        if path != layout.encoder and "logits" not in file.outputs:
            raise UsageError(f"{path} has no output named logits")
        if path != layout.encoder and not {"input_ids", "decoder_input_ids"} & file.inputs.keys():
            raise UsageError(f"{path} has no input named input_ids")
    for name in outline(layout.later).cache:
        source = layout.first if ".encoder." in name else layout.later
        if (present := present_of(name)) not in outline(source).outputs:
            raise UsageError(f"{source} has no output {present} to feed the input {name}")
