"""The checklist of a model: each output, requirement, declared axis and source of data."""

from collections.abc import Collection, Iterator

from torchparity.check.checklist import NOT_CHECKED, Checklist
from torchparity.comparisons.conclusion import DATA, GRADIENTS, Conclusion, Finding, axis_item, requirement_item
from torchparity.comparisons.metrics import requirement
from torchparity.comparisons.reference.reference import Reference
from torchparity.models.transformers import extras

_LEAVE_OUT = "Export the model with all of its outputs, or name the ones that you need with --output."


def checklist_for(reference: Reference, lacks: Collection[str], *, strict: bool) -> Checklist:
    """``lacks`` are the outputs that an existing file does not have."""
    loaded = reference.loaded
    outputs = [path for path in reference.chosen_outputs or reference.output_paths if path not in lacks]
    checklist = Checklist(outputs, strict)
    checklist.items += [requirement_item(str(requirement.parse(text))) for text in loaded.requirements]
    checklist.items += [axis_item(bound.axis.name) for bound in loaded.axes]
    if loaded.data:
        checklist.items.append(DATA)
    if loaded.training:
        checklist.items.append(GRADIENTS)
    checklist.add(_missing_outputs(reference, lacks))
    return checklist


def _missing_outputs(reference: Reference, lacks: Collection[str]) -> Iterator[Conclusion]:
    missing = [path for path in reference.chosen_outputs or reference.tensor_paths if path in lacks]
    customary = [] if reference.chosen_outputs else extras.among(missing, reference.example_output)
    for path in missing:
        if path not in customary:
            reason = f"the file has no output for {path}"
            yield Conclusion(path, Finding.NOT_CHECKED, reason, _LEAVE_OUT, {path: NOT_CHECKED})
    if customary:
        yield Conclusion(customary[0], Finding.LEFT_OUT, f"not in the file, so not compared: {', '.join(customary)}")
