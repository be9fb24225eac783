"""What a failure says beyond what differs: where its input is, and how else to judge a quantised file."""

import shlex
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch

from torchparity.calls import saved
from torchparity.calls.trial import Trial
from torchparity.check.outcome import Outcome
from torchparity.check.workspace import Workspace
from torchparity.common.files import near
from torchparity.models.case_options import CaseOptions
from torchparity.models.dynamic import BoundAxis
from torchparity.models.inputs import Inputs
from torchparity.models.loaded import LoadedModel
from torchparity.results.record import Status


def append(outcome: Outcome, words: str) -> None:
    if outcome.cause and not outcome.cause.finding:
        outcome.cause = outcome.cause.model_copy(update={"finding": outcome.detail.rstrip(".")})
    outcome.detail = f"{outcome.detail.rstrip('.')}. {words}"


def for_repeated_tensor(example: Inputs, trial: Trial) -> str:
    """The remedy for an export that is right while two inputs are one tensor, and wrong once they are two."""
    parted = [name for name in example.repeats() if name not in trial.inputs.repeats()]
    if not parted:
        return ""
    tensors = example.tensors()
    first = next(name for name, tensor in tensors.items() if tensor is tensors[parted[0]])
    return (
        f"The example passes one tensor as both {first} and {parted[0]}, so the export may read only one of them. "
        f"Give each input a tensor of its own, such as {first}.clone(), here and in your own export"
    )


def tell_of_unlike_input(outcome: Outcome, loaded: LoadedModel, trial: Trial) -> None:
    """An export has failed on one of the user's inputs. Say so if it cannot have been made for that input."""
    example, given = loaded.example.leaves(), trial.inputs.leaves()
    remedy = _for_other_tensor(example, given, loaded.dynamic_dims()) or _for_other_constant(example, given)
    if remedy and outcome.cause and not loaded.generation:
        outcome.cause = outcome.cause.model_copy(update={"advice": ""})
        append(outcome, remedy)


def _for_other_tensor(
    example: Mapping[str, Any], given: Mapping[str, Any], dynamic: Mapping[str, Mapping[int, str]]
) -> str:
    for path in {**example, **given}:
        usual, other = example.get(path), given.get(path)
        if isinstance(usual, torch.Tensor) != isinstance(other, torch.Tensor):
            where = "the example" if isinstance(usual, torch.Tensor) else "this input"
            return f"Only {where} has a tensor as {path}, so the two need separate exports. Give each its own target"
        if isinstance(usual, torch.Tensor) and isinstance(other, torch.Tensor):
            shapes = f"{path} has the shape {list(other.shape)} here and {list(usual.shape)} in the example"
            if usual.dim() != other.dim():
                return f"{shapes}, so the two need separate exports. Give each its own target"
            fixed = [dim for dim in range(usual.dim()) if dim not in dynamic.get(path, ())]
            changed = [dim for dim in fixed if usual.shape[dim] != other.shape[dim]]
            if changed:
                axes = ", ".join(f"Axis('dim{dim}', {{{path!r}: {dim}}})" for dim in changed)
                how = f"Declare those that may change, as with Target(dynamic_axes=[{axes}])"
                return f"{shapes}, and an export keeps the example's sizes. {how}"
    return ""


def _for_other_constant(example: Mapping[str, Any], given: Mapping[str, Any]) -> str:
    for path, usual in example.items():
        other = given.get(path, usual)
        if isinstance(usual, np.ndarray) and not np.array_equal(usual, other):
            return f"An export keeps the example's array as {path}, and this input has another. Pass it as a tensor"
        if isinstance(usual, Number | str | None) and isinstance(other, Number | str | None) and usual != other:
            found = f"{path} is {other!r} here and {usual!r} in the example, and an export keeps the example's value"
            return f"{found}. Pass it as a tensor, or give each value its own target"
    return ""


def for_file_axes(loaded: LoadedModel, trial: Trial) -> str:
    changed = [bound for bound in loaded.axes if bound.axis.name in trial.proposal.sizes]
    if not changed or not all(bound.is_from_file for bound in changed):
        return ""
    example = loaded.example.tensors()
    for name, tensor in trial.inputs.tensors().items():  # An input from the data may differ where no axis is.
        free = {dim for bound in loaded.axes for dim in bound.dims.get(name, ())}
        sizes = enumerate(zip(tensor.shape, example.get(name, tensor).shape, strict=False))
        if fixed := [dim for dim, (size, usual) in sizes if size != usual and dim not in free]:
            return f"{name}.shape[{fixed[0]}] is not as in the example, and is no dynamic axis. Export it as one"
    return (
        f"The file declares {' and '.join(bound.axis.name for bound in changed)} as dynamic. If it never gets this "
        "size, give its range with an Axis, or keep to the example's sizes with --shapes static"
    )


def tell_of_small_sizes(outcome: Outcome, axes: Sequence[BoundAxis], *, were_kept: bool) -> None:
    """Only the ONNX exporters take an example in which a dynamic axis has the size 0 or 1."""
    sizes = [f"{bound.axis.name} {bound.given_size}" for bound in axes if bound.given_size is not None]
    if not sizes:
        return
    found = f"example has {' and '.join(sizes)}, which an exporter may take for a constant"
    lacks_operator = outcome.cause and outcome.cause.lacking
    if were_kept and outcome.status in (Status.FAIL_ACCURACY, Status.FAIL_TO_RUN) and not lacks_operator:
        append(outcome, f"The {found}. If that is the cause, an example with a size of 2 or more passes")
    elif not were_kept and outcome.accuracy:
        note = f"the {found}. A larger one was exported here, and your own export needs a size of 2 or more too"
        outcome.accuracy = outcome.accuracy.model_copy(update={"notes": [*outcome.accuracy.notes, note]})


def tell_of_unwritten_memory(outcome: Outcome) -> None:
    kind = outcome.cause.differences.get(str(outcome.wrong), "") if outcome.cause else ""
    if kind.startswith("not finite"):
        append(outcome, "A NaN may be memory that was never written: during the check, torch.empty is filled with NaN")


def tell_of_recorded_axes(outcome: Outcome, axes: Sequence[BoundAxis]) -> None:
    """The user did not write them, and a check that ends this early has no notes to show them in."""
    if axes and outcome.is_fault and not outcome.accuracy:
        code = ", ".join(str(bound.axis) for bound in axes)
        append(outcome, f"The recorded target has dynamic_axes=[{code}], which from_calls(dynamic_axes=...) replaces")


def suggest_metrics(outcome: Outcome, command: str, options: CaseOptions) -> None:
    assert outcome.accuracy and outcome.cause
    has_scores = any("logits" in each.name for each in outcome.accuracy.sample)
    asked = "kl<=0.01" if has_scores else "cosine>=0.98"
    examples = shlex.quote(options.data) if isinstance(options.data, str) else "EXAMPLES"
    how = f"{command} --data {examples} --require '{asked}'" if command else f"data=..., require='{asked}'"
    outcome.cause = outcome.cause.model_copy(update={"advice": ""})
    append(outcome, f"The file is quantised, so it cannot match element by element. Judge it on real data: {how}")


def save_input(outcome: Outcome, trial: Trial, workspace: Workspace, remedy: str = "") -> None:
    """Say that the failing input is not the user's own, where it is, and how to rule such inputs out."""
    assert outcome.accuracy
    is_from_data = trial.proposal.is_real and not trial.proposal.is_given  # A saved input is given.
    words = f"torchparity generated this input from the {'data' if is_from_data else 'example'}"
    if workspace.saved_inputs:
        file = near(saved.save(workspace.saved_inputs(), trial.name, trial.calls).absolute())
        outcome.accuracy = outcome.accuracy.model_copy(update={"saved_input": file})
        words += f", and saved it as {file}"
    how = "narrow the Axis" if trial.proposal.sizes else "say so with Target(valid=...)"
    if not (trial.proposal.sizes or is_from_data):
        how += ", or turn the search off"
    if trial.calls.loss_on:
        remedy = "If your loss does not need the other outputs, return them detached"
    if trial.calls.has_strided_gradients:
        remedy = "A loss such as out.sum() gives such gradients. Call contiguous() on them in the backward pass"
    remedy = remedy or f"If the model never gets such an input, {how}"
    append(outcome, f"{words}. {remedy}")
