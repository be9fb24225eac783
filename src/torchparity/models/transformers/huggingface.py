"""Models from transformers, with inputs that suit their task."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from torchparity.common.errors import UsageError, describe, unknown
from torchparity.models import conditioning, dynamic
from torchparity.models.axis import Axis
from torchparity.models.built import MORE_INPUTS, Built
from torchparity.models.case_options import CaseOptions
from torchparity.models.inputs import Inputs
from torchparity.models.loaded import CASTS
from torchparity.models.suites.catalogue import Entry
from torchparity.models.target import Target
from torchparity.models.transformers import generation, hub, pooling, preprocessing

REDUCED_LAYERS, REDUCED_SEQ_LEN = 2, 128
_LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "encoder_layers", "decoder_layers", "num_decoder_layers")
_PER_LAYER_LISTS = ("layer_types", "attention_layers", "attention_window")
_LONG_TEXT = 1024  # tokens; `--seq-len` asks for more
_AUDIO_SAMPLES = 16_000
_FIRST_ORDINARY_TOKEN = 5
_MOST_SEEDED_LAYERS = 4  # a head, and perhaps a pooler
_ONE_PASS = "only one forward pass was checked; --generate checks generation with a cache"


def check_name(name: str) -> None:
    if hub.is_class_name(name):
        if not hasattr(transformers, name):
            raise unknown("transformers class", name, dir(transformers))
        return
    hub.require([name])
    try:
        transformers.AutoConfig.from_pretrained(str(Path(name).expanduser()) if name.startswith("~") else name)
    except Exception as error:
        raise UsageError(f"hf:{name} is no class, model folder or reachable hub id: {describe(error, 200)}") from None


def hub_entry(name: str) -> Entry:
    """The entry for a hub id or folder: the class that its weights were saved from."""
    location = str(Path(name).expanduser()) if name.startswith("~") else name
    saved_as = transformers.AutoConfig.from_pretrained(location).architectures or []
    known = [architecture for architecture in saved_as if hasattr(transformers, architecture)]
    return Entry(library="hf", architecture=known[0] if known else "AutoModel", hub=location, min_seq_len=1)


def construct(entry: Entry, options: CaseOptions) -> Any:
    """The architecture as transformers initialises it."""
    kind = getattr(transformers, entry.architecture)
    config = kind.config_class(**entry.config | (entry.reduced if options.reduced else {}))
    config.use_cache = options.generate
    if options.reduced:
        for key, value in list(vars(config).items()):
            if key in _LAYER_COUNTS and isinstance(value, int):
                vars(config)[key] = min(value, REDUCED_LAYERS)
            elif key in _PER_LAYER_LISTS and isinstance(value, list):
                vars(config)[key] = value[:REDUCED_LAYERS]
    with _default_dtype(_dtype(options)):
        return kind(config)


def _dtype(options: CaseOptions) -> torch.dtype:
    return CASTS[options.built_in] if options.built_in else torch.float32


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def count_saved(entry: Entry) -> int:
    """The parameters of a saved model, from its config. 0 where that does not tell what they take."""
    try:
        config = transformers.AutoConfig.from_pretrained(entry.hub or "")
        with torch.device("meta"):
            module = getattr(transformers, entry.architecture)(config)
    except Exception:  # Loading it will say what is wrong, if anything is.
        return 0
    return 0 if hasattr(config, "quantization_config") else sum(each.numel() for each in module.parameters())


def _pretrained(entry: Entry, dtype: torch.dtype) -> tuple[Any, str]:
    if entry.hub is None:
        raise UsageError(f"no real weights are known for {entry.architecture}; name a hub id, as hf:OWNER/NAME")
    settings = {key: entry.config[key] for key in ("attn_implementation", "pad_token_id") if key in entry.config}
    try:
        module, report = getattr(transformers, entry.architecture).from_pretrained(
            entry.hub, dtype=dtype, output_loading_info=True, **settings
        )
    except Exception as error:
        raise UsageError(f"no real weights from {entry.hub}: {describe(error)}") from None
    return module, loaded_weights(report, f"{entry.hub}, as {entry.architecture},")


def loaded_weights(report: dict[str, Any], checkpoint: str) -> str:
    """Which weights a model has after loading. transformers fills gaps with random values, and only warns."""
    keys = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    seeded = sorted({key.rpartition(".")[0] for key in keys if not key.endswith("num_batches_tracked")})
    if len(seeded) > _MOST_SEEDED_LAYERS:
        raise UsageError(f"{checkpoint} lacks weights for {len(seeded)} layers: {seeded[0]}, ...")
    return "pretrained" + (f", but seeded in {', '.join(seeded)}" if seeded else "")


def build(entry: Entry, options: CaseOptions) -> Built:
    generator = torch.Generator().manual_seed(options.seed)
    if options.pretrained:
        module, weights = _pretrained(entry, _dtype(options))
    else:
        module, weights = construct(entry, options), "seeded"
        conditioning.randomise_constants(module, generator)
    if options.generate:
        return generation.build(module, weights, options)
    length = seq_len(entry, options, module.config)
    batches = [inputs(module, options, length, generator, number) for number in range(1 + MORE_INPUTS)]
    usual_axes = functools.partial(_usual_axes, module, batches[0], length, entry.min_seq_len)
    axes = usual_axes() if options.shapes == "dynamic" else []
    target = Target(module, (), batches[0], more_inputs=batches[1:], dynamic_axes=axes)
    file_pools = pooling.OUTPUT in options.wanted_outputs
    is_needed = file_pools or bool(options.require)
    is_wanted = options.pretrained and (is_needed or options.data is not None)
    pooled = pooling.of(module.name_or_path, is_needed=is_needed) if is_wanted else None
    notes = [_ONE_PASS] if module.can_generate() and options.pretrained and not options.training else []
    if pooled and file_pools:
        pooled.attach(module, options.wanted_outputs)
        target = replace(target, valid=pooled.is_defined_for)
    elif pooled:
        target = replace(target, postprocess=pooled)
        notes += pooled.notes
    preprocess = preprocessing.for_transformers(module, _longest(module), batches[0])
    classes = {str(name): int(number) for number, name in (module.config.id2label or {}).items()}
    return Built(
        target,
        weights,
        has_varied_inputs=True,
        notes=notes,
        usual_axes=usual_axes,
        preprocess=preprocess,
        classes=classes,
    )


def _usual_axes(module: Any, example: dict[str, torch.Tensor], length: int, shortest: int) -> list[Axis]:
    axes = []
    sequences = {name: 1 for name, tensor in example.items() if tensor.shape[1:] == (length,)}
    if sequences:
        longest = min(_longest(module) or _LONG_TEXT, _LONG_TEXT)
        axes.append(Axis("sequence", sequences, min=min(shortest, length - 1), max=max(longest, length)))
    if "input_values" in example:
        sounds = {name: 1 for name, tensor in example.items() if tensor.shape[1:] == (_AUDIO_SAMPLES,)}
        axes.append(Axis("samples", sounds, min=_AUDIO_SAMPLES // 4, max=2 * _AUDIO_SAMPLES))
    if "pixel_values" in example:
        images = example | {"pixel_values": example["pixel_values"].to(module.dtype)}
        axes += dynamic.image_axes(module, Inputs.of(module, (), images), "pixel_values")
    return axes


def _longest(module: Any) -> int | None:
    """The most tokens that the model has positions for. RoBERTa's positions begin after its padding index."""
    config = module.config.get_text_config(decoder=True)
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
    table = getattr(getattr(module.base_model, "embeddings", None), "position_embeddings", None)
    offset = 0 if (padding := getattr(table, "padding_idx", None)) is None else padding + 1
    return limit - offset if isinstance(limit, int) and limit > 0 else None


def seq_len(entry: Entry, options: CaseOptions, config: Any) -> int:
    if options.seq_len:
        return options.seq_len
    length = max(entry.min_seq_len, min(entry.seq_len, REDUCED_SEQ_LEN) if options.reduced else entry.seq_len)
    limit = getattr(config, "max_position_embeddings", None)
    return min(length, limit) if isinstance(limit, int) and limit > 0 else length


def inputs(
    module: Any, options: CaseOptions, length: int, generator: torch.Generator, number: int = 0
) -> dict[str, torch.Tensor]:
    """One batch. Each ``number`` pads by another amount, and number 1 not at all."""
    config, batch = module.config, options.batch_size
    accepted = inspect.signature(module.forward).parameters
    main = module.main_input_name
    values: dict[str, torch.Tensor] = {}
    if main == "input_ids":
        values["input_ids"], mask = _tokens(config.get_text_config(), batch, length, generator, number)
        if "attention_mask" in accepted:
            values["attention_mask"] = mask
        optional = _optional_text_inputs(config.get_text_config(), mask)
        values |= {name: optional[name] for name in optional if name in options.wanted_inputs and name in accepted}
    if main == "pixel_values" or ("pixel_values" in accepted and hasattr(config, "vision_config")):
        vision = getattr(config, "vision_config", getattr(config, "encoder", config))
        usual: Any = getattr(vision, "image_size", 224)
        size: Any = _crop_size(module.name_or_path) or usual
        sides = (size, size) if isinstance(size, int) else tuple(size)
        values["pixel_values"] = conditioning.images((batch, getattr(vision, "num_channels", 3), *sides), generator)
    elif main == "input_features":
        shape = (batch, config.num_mel_bins, 2 * config.max_source_positions)
        values[main] = torch.randn(shape, generator=generator)
    elif main == "input_values":
        values[main] = torch.randn(batch, _AUDIO_SAMPLES, generator=generator)
    if not values:
        raise UsageError(f"cannot make up a {main} for {type(module).__name__}; write a target function for it")
    if getattr(config, "is_encoder_decoder", False) and "decoder_input_ids" in accepted:
        values["decoder_input_ids"], _ = _tokens(config.get_text_config(decoder=True), batch, length, generator, 1)
    return values | (_labels(module, values, generator) if options.training else {})


def _crop_size(saved_at: str) -> tuple[int, int] | None:
    """What a saved model's image processor cuts images to. Its config may name a size that only pre-training used."""
    try:
        processor = transformers.ImageProcessingMixin.get_image_processor_dict(saved_at)[0] if saved_at else {}
    except OSError:  # It was saved without one.
        return None
    crop = processor.get("crop_size") if processor.get("do_center_crop") else None
    return (crop["height"], crop["width"]) if isinstance(crop, dict) and "height" in crop else None


def _tokens(
    config: Any, batch: int, length: int, generator: torch.Generator, number: int
) -> tuple[torch.Tensor, torch.Tensor]:
    low = min(_FIRST_ORDINARY_TOKEN, config.vocab_size - 1)
    ids = torch.randint(low, config.vocab_size, (batch, length), generator=generator)
    padding = 0 if number == 1 else (length // 8) * (1 + (torch.arange(batch)[:, None] + number) % 3)
    mask = (torch.arange(length) < length - padding).long().expand(batch, length).contiguous()
    pad = getattr(config, "pad_token_id", None)
    return ids.where(mask.bool(), pad if pad is not None and 0 <= pad < config.vocab_size else 0), mask


def _optional_text_inputs(config: Any, mask: torch.Tensor) -> dict[str, torch.Tensor]:
    positions = torch.arange(mask.shape[1]).expand_as(mask).contiguous()
    # A pair of sentences, where the model knows more than one type of token.
    second = (positions >= mask.shape[1] // 3) & (getattr(config, "type_vocab_size", 0) > 1)
    return {"token_type_ids": second * mask, "position_ids": positions}


def _labels(module: Any, values: dict[str, torch.Tensor], generator: torch.Generator) -> dict[str, torch.Tensor]:
    task, config = type(module).__name__, module.config
    first = values.get("decoder_input_ids", next(iter(values.values())))

    def draw(limit: int, *shape: int) -> torch.Tensor:
        return torch.randint(limit, (len(first), *shape), generator=generator)

    if task.endswith("ForQuestionAnswering"):
        return {name: draw(first.shape[1] // 2) for name in ("start_positions", "end_positions")}
    if task.endswith(("ForSequenceClassification", "ForImageClassification", "ForAudioClassification")):
        return {"labels": draw(config.num_labels)}
    if task.endswith("ForTokenClassification"):
        return {"labels": draw(config.num_labels, first.shape[1])}
    if task.endswith(("LM", "LMHeadModel", "ForConditionalGeneration")):
        return {"labels": draw(config.get_text_config(decoder=True).vocab_size, first.shape[1])}
    return {}
