"""Going down the tree of submodules to the innermost that fails on its true eager inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torchparity.backends.protocol import Prepared
from torchparity.calls.quantity import OUTPUT, Kind
from torchparity.check.outcome import Outcome
from torchparity.comparisons import elements
from torchparity.comparisons.base import Sides
from torchparity.models import tree
from torchparity.results.record import Status
from torchparity.workflows.explain import parts
from torchparity.workflows.explain.checks import Checks
from torchparity.workflows.explain.parts import Part


def descend(part: Part, fault: Outcome, checks: Checks, paths: dict[int, str]) -> Iterator[tuple[Part, Outcome]]:
    """Ever smaller parts that fail as ``part`` does."""
    while found := _failing_child(part, fault, checks, paths):
        part.forget_reference()
        part, fault = found
        yield found


def _failing_child(parent: Part, fault: Outcome, checks: Checks, paths: dict[int, str]) -> tuple[Part, Outcome] | None:
    for child in _suspects(parts.children(parent, paths), checks):
        outcome = checks.journal.ask(child.name, lambda: _try_alone(child, parent, fault, checks))  # noqa: B023
        if outcome.is_like(fault):
            return child, outcome
        child.forget_reference()
    return None


def _suspects(group: Sequence[Part], checks: Checks) -> Iterator[Part]:
    """The parts that halving does not clear, first to last."""
    if len(group) <= 2:
        yield from group
        return
    first, second = group[: (len(group) + 1) // 2], group[(len(group) + 1) // 2 :]
    if not checks.of(parts.side_by_side(first)).is_right:
        yield from _suspects(first, checks)
    yield from _suspects(second, checks)


def _try_alone(child: Part, parent: Part, fault: Outcome, checks: Checks) -> Outcome:
    outcome = checks.run(lambda: child.model)
    wrong_outputs = all(each.wrong and each.wrong.kind == Kind.OUTPUT for each in (outcome, fault))
    can_be_harmless = wrong_outputs and not parent.setting.training
    if outcome.prepared and can_be_harmless and _is_harmless(child, outcome.prepared, parent):
        return replace(outcome, status=Status.INCONCLUSIVE, detail=f"its parent stays right, though {outcome.detail}")
    return outcome


def _is_harmless(child: Part, prepared: Prepared, parent: Part) -> bool:
    """Whether the eager parent stays right when it is handed the back end's output for this child.

    Such a child is wrong, say in a tail that the next layer discards, but is not why the model is.
    """
    try:
        for origin, inputs in zip(child.origins, child.inputs, strict=True):
            with prepared.settings():
                output = child.reference.observe(prepared.call, inputs).output
            output = tree.rebuild(output, OUTPUT, lambda _, leaf: _on_device(leaf, parent))

            def substitute(module: Any, occurrence: int, output: Any = output) -> Any:
                return output if module is child.module and occurrence == child.occurrence else None

            trial = parent.reference.trials[origin]
            with parts.outermost_calls(parent.module, after=substitute):
                seen = parent.reference.observe(parent.module, trial.inputs)
            if not elements.is_right(Sides(parent.reference), trial, seen):
                return False
    except Exception:  # The parent cannot even take the wrong value, as when its dtype or shape is off.
        return False
    return True


def _on_device(leaf: Any, part: Part) -> Any:
    return leaf.to(part.setting.device) if hasattr(leaf, "to") else leaf
