"""From a program that fails to a finding: on which form of the back end it is shrunk, and what is recorded of it."""

import re
from dataclasses import asdict

from torchparity.check.outcome import Outcome
from torchparity.results.payloads import FuzzFinding
from torchparity.workflows.fuzz.checker import Checker, Form
from torchparity.workflows.fuzz.programs import evaluation
from torchparity.workflows.fuzz.programs.program import Program
from torchparity.workflows.fuzz.shrink import Shrinker
from torchparity.workflows.fuzz.steering import Origin

# Most of the time of an export or a compilation is the same for one small program as for several.
_CANDIDATES_TOGETHER = 6


def without_kernels(checker: Checker, program: Program, error: Outcome | None = None) -> Shrinker | None:
    """For a program that is wrong, or has this error, before any kernel is built. Each check is then quick."""
    form: Form = "unbuilt" if error and error.symptom == "error" else "graph"
    if form not in checker.forms:
        return None
    checked = checker.check(program, form)
    is_there = checked.is_like(error) if error else checked.symptom == "wrong"
    return Shrinker(checker, program, checked, form) if is_there else None


def on_screening(checker: Checker, program: Program, failure: Outcome) -> Shrinker:
    is_together = failure.symptom == "wrong" or checker.backend.fuses
    return Shrinker(checker, program, failure, "screening", _CANDIDATES_TOGETHER if is_together else 1)


def is_confirmed(shrinker: Shrinker) -> bool:
    """Whether the shrunk program fails alone, on the back end with its own settings."""
    checker = shrinker.checker
    if checker.forms[shrinker.form] is checker.backend and shrinker.together == 1:
        return True
    checked = checker.check(shrinker.program)
    # Screening builds the kernels at another time than the compiler, so it words their errors otherwise.
    is_screened = checker.forms[shrinker.form] is not checker.backend
    are_errors = is_screened and checked.symptom == shrinker.failure.symptom == "error"
    if not (checked.is_like(shrinker.failure) or are_errors):
        return False
    checked.reached, shrinker.failure = shrinker.failure.reached, checked
    return True


def _patterns(checked: Outcome) -> list[str]:
    """Without the numbers of a pattern's forms. Those that only drop a view come last, since most programs have one."""
    entries = {entry for entries in checked.reached.values() for entry in entries if entry.startswith("pattern: ")}
    names = {re.sub(r"^pattern: |_(pattern|replace).*", "", entry) for entry in entries}
    return sorted(names, key=lambda name: ("view" in name, name))


def of(origin: Origin, shrinker: Shrinker) -> FuzzFinding:
    program, checked = shrinker.program, shrinker.failure
    symptom = "alias" if shrinker.is_about_memory else checked.symptom or ""
    return FuzzFinding(
        operators=program.operators,
        marks=program.traits + [symptom] * (symptom != "wrong"),
        aten_operators=evaluation.aten_operators(program),
        pairs=sorted(program.pairs()),
        error=" ".join(checked.cause.gist) if checked.cause and checked.symptom == "error" else "",
        number=origin.number,
        variation=origin.variation,
        patterns=_patterns(checked) if shrinker.form == "graph" and checked.symptom == "wrong" else [],
        is_in_graph=shrinker.form == "graph",
        program=asdict(program),
    )
