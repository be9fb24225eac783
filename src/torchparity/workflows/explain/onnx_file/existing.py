"""``explain`` for an existing ONNX file: the first module that is wrong, or the layers that lose the most."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torchparity.backends.base import BaseBackend
from torchparity.backends.onnx.decoder import FileDecoder
from torchparity.backends.onnx.file import PreparedFiles
from torchparity.calls import saved, state
from torchparity.calls.observe import call_once
from torchparity.check.outcome import Outcome
from torchparity.check.pipeline import prepare_backend, request_for
from torchparity.check.workspace import Workspace
from torchparity.common.files import write_text
from torchparity.comparisons.reference.reference import Reference
from torchparity.comparisons.reference.tolerance import margin
from torchparity.hardware.processor import can_saturate_int8
from torchparity.models.case_options import CaseOptions
from torchparity.models.decoding import TOKENS, Generation, without_padding
from torchparity.models.inputs import Inputs
from torchparity.workflows.explain import steps
from torchparity.workflows.explain.onnx_file.effects import Effects, is_unused
from torchparity.workflows.explain.onnx_file.matching import Key, Point, Walk
from torchparity.workflows.explain.onnx_file.onnx_values import Values
from torchparity.workflows.explain.record import EXCLUSIONS, LayerError

_SUSPECT = 3  # times the error that a layer's bit width explains
_LEAST_SUSPECT = 0.02  # A smaller error is no sign of wrong scales, however little of it rounding explains.
_MOST_DOUBTS, _BLOCK = 12, 128
_LARGE = 0.2  # In a quantised file, a match with a larger error may be one of chance.
_EXCLUDED_ERROR, _EXCLUDED_LAYERS = 0.8, 1 / 3  # the share of the squared errors to remove, with at most these layers
_SATURATION = (
    "int8 products can saturate on this processor, which has no VNNI, and that gives such an error too: "
    "try reduce_range=True or uint8 weights"
)
_OTHER_WEIGHTS = (
    "none of the model's weight matrices is in the file unchanged, so it may have been exported from other weights. "
    "The target must load the weights that you exported"
)


def failing_inputs(reference: Reference, whole: Outcome) -> Inputs:
    loaded = reference.loaded
    if whole.saved_input:
        return saved.load(Path(whole.saved_input), loaded)[1].inputs[0]
    known = (trial.inputs for trial in reference.trials if trial.name == whole.input)
    batches = (
        batch.inputs for batch in (loaded.data.batches() if loaded.data else ()) if whole.input in (None, batch.name)
    )
    return next(known, None) or next(batches, loaded.example)


def investigate(
    reference: Reference, backend: BaseBackend, options: CaseOptions, workspace: Workspace, whole: Outcome, out: Path
) -> tuple[dict[str, Any], list[str]]:
    """The findings for ``explain.json``, and notes."""
    loaded, request = reference.loaded, request_for(reference, options, workspace)
    prepared = prepare_backend(backend, reference, request, workspace.steps)
    assert isinstance(prepared, PreparedFiles)
    if not (whole.is_fault or prepared.is_quantised):
        return {}, []
    inputs, findings = failing_inputs(reference, whole), dict[str, Any]()
    if loaded.generation:
        findings["step"] = whole.wrong.call if whole.wrong and not prepared.is_quantised else 1
        inputs = inputs.override({TOKENS: inputs.kwargs[TOKENS][:, : findings["step"]]})
        inputs = _alike_on_both_sides(inputs, prepared.call, loaded.generation)
    with torch.no_grad():
        call_once(prepared.call, loaded, inputs.clone())
    module = root = loaded.module
    if loaded.generation:
        root = loaded.generation.model
        _, module, inputs = steps.eager_calls(loaded, inputs, findings["step"])[-1]
        module.keep = 0  # type: ignore[assignment]
    ran = [(path, session.last_feeds) for path, session in prepared.sessions.items() if session.last_feeds]
    values = Values(*ran[0], workspace.folder)  # Of several files, that is the decoder of the last step.
    paths = {layer: path for path, layer in root.named_modules()}
    masks = (t for name, t in inputs.tensors().items() if "attention_mask" in name and t.dim() == 2)
    real = next((mask.bool().cpu() for mask in masks), None)

    def call() -> Any:
        with torch.no_grad(), state.restored(module):
            return call_once(module, loaded, inputs.clone())

    def walk(banned: set[Key], *, follow: bool = True) -> list[Point]:
        return Walk(values, paths, real, banned, follow=follow).run(call, folded).points

    folded = Walk(values, paths, real, (), follow=False).run(call).foldable()
    rounding = margin(loaded.precision) * torch.finfo(loaded.precision).eps  # of one layer, as the check takes it
    noise = margin(loaded.precision) * rounding  # Several layers may lie between two values that the file has.
    banned = _fused_away(walk(set(), follow=False), values, noise)
    layers = {path: layer for layer, path in paths.items()}
    if prepared.is_quantised:
        points = _without_chance_matches(walk, banned, _LARGE)
        more, notes = _lossy(points, values, layers, Effects(call, layers, real), out)
    else:
        for _ in range(_MOST_DOUBTS):
            wrong, detail = _first_wrong(_without_chance_matches(walk, banned, noise), noise)
            if not (wrong and is_unused(layers[wrong.key[0]], call, prepared.lacks)):
                break
            banned |= {(*wrong.key[:2], side) for side in ("input", "output")}
        more, notes = _blaming(wrong, detail, values)
        matrices = [weight.detach() for weight in root.parameters() if weight.dim() > 1 and weight.numel()]
        if more and matrices and not values.stores_any(matrices):
            notes.append(_OTHER_WEIGHTS)
    if (blamed := more.get("module")) is not None:
        more["module_class"] = type(layers[blamed]).__name__
    return findings | more, notes


def _alike_on_both_sides(inputs: Inputs, decoder: Any, generation: Generation) -> Inputs:
    """Values can be matched only if the last call of the file has the same tokens, in the same places, as eager's."""
    assert isinstance(decoder, FileDecoder)
    decoder.takes_one_token |= generation.decoder().takes_one_token
    prompt = inputs.kwargs
    if not decoder.counting or prompt["attention_mask"].all():
        return inputs
    row = int(prompt["attention_mask"].sum(1).argmax())
    return replace(inputs, kwargs=without_padding(prompt, row))


def _fused_away(points: Sequence[Point], values: Values, noise: float) -> set[Key]:
    """A value that only resembles the module's, and from which right values follow, is no counterpart."""
    right = 0
    for point in points:
        right |= values.ancestors[point.value.node] if point.value and point.error <= noise / 10 else 0
    return {point.key for point in points if point.value and point.error > noise and right >> point.value.node & 1}


def _without_chance_matches(walk: Callable[[set[Key]], list[Point]], banned: set[Key], large: float) -> list[Point]:
    """Going on with a value that is no counterpart spoils what follows. Then the rest fits better without it."""
    points, confirmed = walk(banned), set[Key]()

    def rest(found: Sequence[Point], key: Key) -> float:
        return sum(min(point.error, 1) ** 2 for point in found if point.key != key and point.value)

    for _ in range(_MOST_DOUBTS):
        doubts = [point.key for point in points if point.value and point.error > large and point.key not in confirmed]
        if not doubts:
            break
        other = walk(banned | {doubts[0]})
        if rest(other, doubts[0]) < 0.8 * rest(points, doubts[0]):
            points, banned = other, banned | {doubts[0]}
        else:
            confirmed.add(doubts[0])
    return points


def _first_wrong(points: Sequence[Point], noise: float) -> tuple[Point | None, str]:
    """With what is wrong about it."""
    last_right = -1
    for number, point in enumerate(points):
        if point.value and point.error > noise:
            # A layer before it that has no counterpart at all is wrong beyond recognition.
            lost = (each for each in points[last_right + 1 : number] if each.error > noise and each.key[2] == "output")
            first = next(lost, point)
            what = f"is off by {first.error:.2g} of its norm" if first.value else "is like no value in the file"
            place = "its output" if first.key[2] == "output" else f"what it passes to {first.key[0]}"
            return first, f"{place} {what}"
        last_right = number if point.value else last_right
    lost = (point for point in points[last_right + 1 :] if point.error > noise)
    return next(lost, None), "from here on no value of the model is in the file"


def _blaming(point: Point | None, detail: str, values: Values) -> tuple[dict[str, Any], list[str]]:
    if point:
        nodes = [values.nodes[point.value.node].op_type] if point.value else []
        return {"module": point.owner, "onnx_operators": nodes, "part_detail": detail}, []
    why = "with ONNX Runtime's optimizations off, every module that has a counterpart in the file is right"
    return {}, [f"{why}. The fault may be in those optimizations, in a cache, or in an output that is no float"]


def _rounded(values: torch.Tensor, bits: int, scales: int) -> torch.Tensor:
    """Weights, with one scale for the tensor or for each channel. Below 8 bits there is one for each block."""
    if bits < 8:
        groups = values.reshape(-1, math.gcd(_BLOCK, values.shape[-1]))
        largest = groups.abs().amax(1, keepdim=True).expand_as(groups).reshape(values.shape)
    else:
        channel = next((dim for dim, size in enumerate(values.shape) if size == scales), None)
        largest = values.abs().amax([dim for dim in range(values.dim()) if dim != channel], keepdim=True)
    step = largest.clamp(min=1e-30) / (2 ** (bits - 1) - 1)
    return (values / step).round() * step


def _in_8_bits(values: torch.Tensor) -> torch.Tensor:
    step = (values.max().clamp(min=0) - values.min().clamp(max=0)).clamp(min=1e-30) / 255
    return (values / step).round() * step


def _explained(layer: nn.Module, given: torch.Tensor | None, bits: int, scales: int) -> float | None:
    """The error of the eager layer with its input, weights and output rounded as the file's may be."""
    if given is None:
        return None
    with torch.no_grad():
        exact = layer(given.clone()).float()
        with state.swapped(layer, lambda weight: _rounded(weight, bits, scales) if weight.dim() > 1 else weight):
            rough = layer(_in_8_bits(given) if given.is_floating_point() and bits == 8 else given).float()
    return float(((_in_8_bits(rough) if bits == 8 else rough) - exact).norm() / exact.norm().clamp(min=1e-30))


def _layer_errors(
    points: Sequence[Point], values: Values, layers: dict[str, nn.Module], effects: Effects
) -> Iterator[LayerError]:
    claimed = 0
    for point in (point for point in points if point.value):
        assert point.value
        own, claimed = values.ancestors[point.value.node] & ~claimed, claimed | values.ancestors[point.value.node]
        bits = {n: width for n in range(point.value.node + 1) if own >> n & 1 and (width := values.weight_bits(n))}
        scales = max(map(values.scale_count, bits), default=1)
        explained = _explained(layers[point.owner], point.given, min(bits.values()), scales) if bits else None
        yield LayerError(
            module=point.owner,
            module_class=type(layers[point.owner]).__name__,
            error=point.error,
            explained=explained,
            bits=min(bits.values(), default=None),
            is_suspect=point.error > max(_SUSPECT * explained, _LEAST_SUSPECT)
            if explained is not None
            else point.error > 0.5,
            nodes=[name for node in bits if (name := values.original_name(node))],
            float_bytes=sum(map(values.float_bytes, bits)),
            effect=effects.of(point) if bits else 0,
        )


def _together(first: LayerError, other: LayerError) -> LayerError:
    """Of a module that is called several times."""
    sums = {"float_bytes": first.float_bytes + other.float_bytes, "effect": math.hypot(first.effect, other.effect)}
    return first.model_copy(update={"nodes": list(dict.fromkeys(first.nodes + other.nodes)), **sums})


def _lossy(
    points: Sequence[Point], values: Values, layers: dict[str, nn.Module], effects: Effects, out: Path
) -> tuple[dict[str, Any], list[str]]:
    by_module: dict[str, LayerError] = {}
    for layer in sorted(_layer_errors(points, values, layers, effects), key=lambda layer: -layer.error):
        first = by_module.get(layer.module)
        by_module[layer.module] = _together(first, layer) if first else layer
    ranked = sorted((each for each in by_module.values() if each.error > 1e-5), key=lambda each: not each.is_suspect)
    if not ranked:
        return {}, ["no value inside the file could be matched to a module of the model"]
    quantised, excluded = [layer for layer in ranked if layer.nodes], list[LayerError]()
    sound = sum(layer.error**2 for layer in quantised if not layer.is_suspect)
    for layer in quantised[: math.ceil(len(quantised) * _EXCLUDED_LAYERS)]:
        if sum(each.error**2 for each in excluded if not each.is_suspect) < _EXCLUDED_ERROR * sound:
            excluded.append(layer)
    nodes = [node for layer in excluded for node in layer.nodes]
    write_text(out / EXCLUSIONS, json.dumps(nodes, indent=2) + "\n")
    notes = [
        f"{layer.module} adds an error of {layer.error:.2g}"
        + (f", where {layer.bits} bits explain {layer.explained:.2g}" if layer.explained is not None else "")
        + ": look at its scales and zero points"
        for layer in ranked[:3]
        if layer.is_suspect
    ]
    if can_saturate_int8() and any(layer.is_suspect and layer.bits == 8 for layer in ranked):
        notes.append(_SATURATION)
    return {"module": ranked[0].module, "layers": ranked, "nodes_to_exclude": nodes}, notes
