"""Running the model and a candidate on the input that fails, and naming the layer at which they part."""

import inspect
import linecache
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torchparity.backends.candidate.building import Implementation, own_name
from torchparity.backends.candidate.running import PreparedCandidate
from torchparity.calls import saved
from torchparity.calls.observe import Observation
from torchparity.calls.quantity import OUTPUT, Kind, Quantity
from torchparity.calls.trial import EXAMPLE
from torchparity.check.outcome import Outcome
from torchparity.comparisons.reference.noise import Errors, Noise
from torchparity.comparisons.reference.reference import Reference
from torchparity.comparisons.reference.tolerance import margin
from torchparity.hardware import devices
from torchparity.models.decoding import TOKENS
from torchparity.models.inputs import Calls
from torchparity.results.record import Status
from torchparity.workflows.explain import frames
from torchparity.workflows.explain.candidate.counterparts import Counterparts, Divergence, difference, error
from torchparity.workflows.explain.candidate.trace import Call, Trace, Value
from torchparity.workflows.explain.onnx_file import existing
from torchparity.workflows.explain.parts import common_path

Findings = dict[str, Any]  # fields of `Explanation`, and perhaps a note
_MOST_NAMED = 4
# Where the model's output is only just wrong, the layers are judged more strictly, by up to this factor.
_CLEARLY_WRONG, _MOST_STRICTNESS = 6, 12
_NO_LAYER = "on this input every layer computes what the model's does, so no layer is named"


class Locator:
    def __init__(self, reference: Reference, prepared: PreparedCandidate, whole: Outcome) -> None:
        self._reference, self._prepared, self._whole = reference, prepared, whole
        self._loaded = loaded = reference.loaded
        self._wrong = whole.wrong or Quantity(Kind.OUTPUT, OUTPUT)
        root = loaded.generation.model if loaded.generation else loaded.module
        self._paths = {layer: path for path, layer in root.named_modules()}
        self._layers = dict(root.named_modules())
        self._calls = self._failing_calls()
        # In training, each input is given twice: before a step and after it.
        steps = loaded.training and any(parameter.requires_grad for parameter in root.parameters())
        self._number = len(self._calls.inputs) * (1 + steps) - (steps and self._wrong.kind != Kind.OUTPUT_AFTER_STEP)
        self._rounding = margin(loaded.precision) * torch.finfo(loaded.precision).eps

    def _failing_calls(self) -> Calls:
        """Up to the one that is wrong."""
        reference, whole = self._reference, self._whole
        known = next((trial.calls for trial in reference.trials if trial.name == whole.input), None)
        if known is None and whole.saved_input:
            known = saved.load(Path(whole.saved_input), self._loaded)[1]
        calls = known or Calls.single(existing.failing_inputs(reference, whole))
        if self._loaded.generation:
            tokens = calls.inputs[0].kwargs[TOKENS][:, : self._wrong.call if whole.wrong else None]
            return Calls.single(calls.inputs[0].override({TOKENS: tokens}))
        return replace(calls, inputs=calls.inputs[: self._wrong.call]) if whole.wrong else calls

    def findings(self) -> Findings:
        made = self._prepared.made
        paths = {layer: own_name(path) for path, layer in made.layers.named_modules()}
        other = Trace(paths, self._number, with_operators=True)
        try:
            got = self._run_candidate(other)
        except Exception:
            return self._raised(other)
        if self._whole.status != Status.FAIL_ACCURACY:
            return _source(self._whole.raised_at)
        if self._wrong.kind == Kind.BUFFER:
            return self._blame(self._wrong.path.rpartition(".")[0])
        if self._wrong.kind in (Kind.ARGUMENT, Kind.ALIAS):
            return {"note": "the fault is in which memory the candidate writes to or returns, so no layer is named"}
        model = Trace(self._paths, self._number)
        eager = self._reference.observe(model.following(self._eager()), self._calls, model)
        pairs = Counterparts(model, other, _names(made, self._layers))
        if self._loaded.requirements:
            return self._largest_loss(model, pairs)
        labels = model.outputs.get(self._wrong) if not self._loaded.training else None
        values = [each for each in model.values if not labels or each.number in labels]
        pairs.match(self._allowed(model, pairs, values))
        if self._wrong.kind == Kind.GRADIENT:
            return {"direction": "backward"} | self._backward(model, pairs, eager, got)
        divergence = pairs.first_divergence(values)
        return {"direction": "forward"} | (self._describe(divergence) if divergence else {"note": _NO_LAYER})

    def _eager(self) -> Any:
        """In generation it goes step by step, as the candidate does."""
        return self._loaded.generation.decoder() if self._loaded.generation else self._loaded.module

    def _run_candidate(self, trace: Trace) -> Observation:
        reference, prepared = self._reference, self._prepared
        if self._whole.input != EXAMPLE:  # It may remember that.
            with suppress(Exception), prepared.settings():
                reference.observe(prepared.call, self._loaded.example)
        with prepared.settings(), devices.empty_as_nan():
            return reference.observe(trace.following(prepared.call), self._calls, trace)

    def _raised(self, other: Trace) -> Findings:
        names = _names(self._prepared.made, self._layers)
        known = (name for call in reversed(other.stack) for name in names.get(call.layer, ()) if name in self._layers)
        return self._blame(next(known, "")) | _source(self._whole.raised_at)

    def _blame(self, path: str) -> Findings:
        return {"module": path, "module_class": type(self._layers[path]).__name__} if path in self._layers else {}

    def _allowed(self, model: Trace, pairs: Counterparts, values: list[Value]) -> dict[Value, float]:
        """How far rounding may move each value: by what a run with the errors of honest kernels does."""
        noisy = Trace(self._paths, self._number)
        noise = Noise(Errors(coarsest=self._loaded.finest), None, self._loaded.module)
        with suppress(Exception):
            self._reference.observe(noisy.following(self._eager()), self._calls.map_values(noise.on_input), noise)
        share = max(self._rounding, self._loaded.tolerance.relative if self._loaded.tolerance else 0)
        allowed = {each: share * float(each.tensor.nan_to_num(0, 0, 0).abs().max()) for each in model.values}
        moved = {(call.layer, call.occurrence): call for call in noisy.calls}
        gaps: dict[Value, float] = {}
        for call in model.calls:
            twin = moved.get((call.layer, call.occurrence), call)
            for ours, theirs in zip([*call.inputs, *call.outputs], [*twin.inputs, *twin.outputs], strict=False):
                if ours.tensor.shape == theirs.tensor.shape:
                    gaps[ours] = float((ours.tensor - theirs.tensor).nan_to_num(0, 0, 0).abs().max())
        allowed = {each: limit + 2 * gaps.get(each, 0) for each, limit in allowed.items()}
        if not values or self._wrong.kind == Kind.GRADIENT:
            return allowed
        ratio = pairs.least_gap(values[-1]) / (allowed[values[-1]] or 1e-30)
        scale = min(1, max(ratio / _CLEARLY_WRONG, 1 / _MOST_STRICTNESS))
        return {each: limit * scale for each, limit in allowed.items()}

    def _describe(self, found: Divergence) -> Findings:
        ours, theirs = found.ours, found.theirs
        assert ours.owner
        path = ours.owner.path
        place = f"the output of {path or 'the model'}"
        if not ours.made_by or ours.made_by[0] is not ours.owner:
            place = f"what {path or 'the model'} passes to {ours.taken_by[0].path}"
        if theirs is None:
            return self._blame(path) | {"part_detail": f"{place} is like no value in the candidate"}
        size = error(ours.tensor, theirs.tensor)
        how = f"is off by {size:.2g} of its norm" if size < 1e12 else "is NaN or infinite on one side only"
        findings = {"part_detail": f"{place} is the first value that differs by more than rounding: it {how}"}
        fused = [call for call in found.fused if not path or not f"{call.path}.".startswith(f"{path}.")]
        if fused:
            path, findings["note"] = _among_fused([*fused, ours.owner])
        return self._blame(path) | findings | _in_the_candidate(theirs)

    def _largest_loss(self, model: Trace, pairs: Counterparts) -> Findings:
        """A lossy candidate differs by more than rounding at once. What matters is where its error grows the most."""
        errors, growth = dict[int, float](), dict[Value, float]()
        for ours in (each for each in model.values if each.made_by and each.owner):
            if named := pairs.named(ours):
                errors[ours.number] = min(error(ours.tensor, each.tensor) for each in named)
                growth[ours] = errors[ours.number] - max((errors.get(n, 0) for n in ours.ancestors), default=0)
        worst = max(growth, key=growth.__getitem__, default=None)
        if worst is None or worst.owner is None or growth[worst] <= self._rounding:
            return {"note": _NO_LAYER}
        now, before = errors[worst.number], errors[worst.number] - growth[worst]
        detail = f"the error grows the most here, from {before:.2g} of the norm to {now:.2g}"
        return self._blame(worst.owner.path) | {"part_detail": detail} | _in_the_candidate(pairs.named(worst)[0])

    def _backward(self, model: Trace, pairs: Counterparts, eager: Observation, got: Observation) -> Findings:
        """The backward pass starts at the end, so the last layer with a wrong gradient is at fault."""
        limit = self._rounding * margin(self._loaded.precision) ** (self._loaded.precision.itemsize > 2)
        places: dict[Call, str] = {}
        received: dict[Value, tuple[Call, float]] = {}  # for each wrong gradient, the layer that sent it back
        for ours in model.values:
            theirs = [each.gradient for each in pairs.found[ours] if each.is_between_layers]
            if ours.gradient is None or not theirs:
                continue
            size = min(1.0 if each is None else error(ours.gradient, each) for each in theirs)
            call = ours.taken_by[-1] if ours.taken_by else self._call_after(ours, model)
            if size > limit and ours.gradient.any() and call:
                places[call] = f"the gradient of its input is off by {size:.2g} of its norm"
                received[ours] = call, size
        gradients = {name: value for name, value in eager.values.items() if name.kind == Kind.GRADIENT}
        largest = max(float(value.abs().max()) for value in gradients.values() if value.numel())
        for name, value in gradients.items():
            call = self._call_with(name.path, model.calls)
            if call and name.path not in self._prepared.unpaired and name in got.values and value.numel():
                gap = float(difference(value, got.values[name]).max())
                if gap > limit * max(float(value.abs().max()), largest / 100):
                    places[call] = f"the {name} is off by {error(value, got.values[name]):.2g} of its norm"
        if not places:
            return {"note": _NO_LAYER}
        last = max(places, key=model.calls.index)
        # A module's call begins before those of its layers, but its own code may come after them.
        for value in last.outputs:
            if value in received and received[value][0] is not last:
                call, size = received[value]
                places[call] = f"the gradient that it sends back to {last.path} is off by {size:.2g} of its norm"
                last = call
                break
        counterparts = (each for value in last.outputs for each in pairs.found[value] if each.made_by)
        theirs_too = next(counterparts, None)
        findings = self._blame(last.path) | {"part_detail": places[last]}
        return findings | (_in_the_candidate(theirs_too) if theirs_too else {})

    @staticmethod
    def _call_after(value: Value, model: Trace) -> Call | None:
        """The layer whose own code goes on with a value that no layer takes."""
        return next((each.owner for each in model.values if value.number in each.ancestors), None)

    def _call_with(self, parameter: str, calls: Iterable[Call]) -> Call | None:
        """The first call of the innermost layer that holds a parameter."""
        holders = [call for call in calls if call.path and parameter.startswith(f"{call.path}.")]
        outermost = None if parameter.startswith("input ") else next(iter(calls), None)
        return max(holders, key=lambda call: len(call.path), default=outermost)


def _names(made: Implementation, model: Mapping[str, nn.Module]) -> dict[object, list[str]]:
    """For each layer of the candidate, the paths that it may have in the model: by its place, and by its origin."""
    names: dict[object, list[str]] = {}

    def visit(layer: nn.Module, paths: list[str]) -> None:
        if layer not in names:
            names[layer] = list(dict.fromkeys([*paths, *filter(None, [made.origins.get(layer)])]))
            count = len(list(layer.children()))
            # In a list of another length, a layer's number says nothing.
            alike = [path for path in names[layer] if path in model and len(list(model[path].children())) == count]
            for key, child in layer.named_children():
                visit(child, [f"{path}.{key}" if path else key for path in (alike if key.isdigit() else names[layer])])

    for root in made.layers:
        visit(root, [made.origins.get(root, "")])
    return names


def _among_fused(calls: list[Call]) -> tuple[str, str]:
    """Of a few layers, the last that has weights is named, and of many the module that holds them."""
    paths = list(dict.fromkeys(call.path for call in calls))
    shown = paths if len(paths) <= _MOST_NAMED else [paths[0], f"{len(paths) - 2} more", paths[-1]]
    listed = ", ".join(path or "the model's own code" for path in shown)
    note = f"the candidate has no values between these, as if it had fused them, so the fault may be in any: {listed}"
    if len(paths) > _MOST_NAMED:
        return common_path(paths), note
    layers = (call for call in reversed(calls) if isinstance(call.layer, nn.Module))
    return next((call.path for call in layers if any(True for _ in call.layer.parameters(False))), paths[-1]), note


def _in_the_candidate(value: Value) -> Findings:
    call = value.owner
    if call is None or not isinstance(call.layer, nn.Module):
        return {}
    code = getattr(inspect.unwrap(call.layer.forward), "__code__", None)
    line = (code.co_filename, code.co_firstlineno) if code and frames.is_models(code.co_filename) else None
    return {"candidate_module": f"{call.path or 'the candidate itself'} ({type(call.layer).__name__})"} | _source(line)


def _source(line: frames.Line | None) -> Findings:
    if line is None:
        return {}
    return {"source": f"{Path(line[0]).absolute()}:{line[1]}", "source_text": linecache.getline(*line).strip()}
