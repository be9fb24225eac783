"""Going down the tree of submodules to the innermost that fails on its true eager inputs."""

from collections.abc import Iterator, Sequence
from typing import Any

from torchparity.backends.base import Prepared
from torchparity.explain import parts
from torchparity.explain.journal import Outcome
from torchparity.explain.parts import Part
from torchparity.explain.trials import Trials
from torchparity.models import tree
from torchparity.results.record import Status
from torchparity.verdict.judge import Judge
from torchparity.verdict.observe import OUTPUT


def descend(part: Part, fault: Outcome, trials: Trials, paths: dict[int, str]) -> Iterator[tuple[Part, Outcome]]:
    """Ever smaller parts that fail as ``part`` does."""
    while found := _failing_child(part, fault, trials, paths):
        part.forget_reference()
        part, fault = found
        yield found


def _failing_child(parent: Part, fault: Outcome, trials: Trials, paths: dict[int, str]) -> tuple[Part, Outcome] | None:
    for child in _suspects(parts.children(parent, paths), trials):
        outcome = trials.journal.ask(child.name, lambda: _try_alone(child, parent, fault, trials))  # noqa: B023
        if outcome.is_like(fault) and not outcome.harmless and "captured no graph" not in outcome.detail:
            return child, outcome
        child.forget_reference()
    return None


def _suspects(group: Sequence[Part], trials: Trials) -> Iterator[Part]:
    """The parts that halving does not clear, first to last."""
    if len(group) <= 2:
        yield from group
        return
    first, second = group[: (len(group) + 1) // 2], group[(len(group) + 1) // 2 :]
    if not trials.of(parts.side_by_side(first)).is_right:
        yield from _suspects(first, trials)
    yield from _suspects(second, trials)


def _try_alone(child: Part, parent: Part, fault: Outcome, trials: Trials) -> Outcome:
    outcome, prepared = trials.run(lambda: child.reference)
    wrong_outputs = all(
        each.status == Status.FAIL_ACCURACY and (each.output or "").startswith(OUTPUT) for each in (outcome, fault)
    )
    if prepared and wrong_outputs and not parent.setting.training:
        return outcome.model_copy(update={"harmless": _is_harmless(child, prepared, parent)})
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

            def transplant(module: Any, occurrence: int, output: Any = output) -> Any:
                return output if module is child.module and occurrence == child.occurrence else None

            answer = parent.reference.answers[origin]
            with parts.outermost_calls(parent.module, after=transplant):
                seen = parent.reference.observe(parent.module, answer.inputs)
            if not Judge(parent.reference, effects=False).accepts(answer, seen):
                return False
    except Exception:  # The parent cannot even take the wrong value, as when its dtype or shape is off.
        return False
    return True


def _on_device(leaf: Any, part: Part) -> Any:
    return leaf.to(part.setting.device) if hasattr(leaf, "to") else leaf
