"""The search: checking batches of programs, and following up each one that fails."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from torchparity.check.outcome import Outcome
from torchparity.results.payloads import FuzzData, FuzzFinding, FuzzRefusal
from torchparity.workflows.fuzz import finding as findings
from torchparity.workflows.fuzz import knowledge
from torchparity.workflows.fuzz.checker import Checker, differences
from torchparity.workflows.fuzz.knowledge import Knowledge
from torchparity.workflows.fuzz.programs import edits, evaluation, generator
from torchparity.workflows.fuzz.programs.defined import Invalid
from torchparity.workflows.fuzz.programs.operators import KINDS, OPERATORS
from torchparity.workflows.fuzz.programs.program import Program, join
from torchparity.workflows.fuzz.shrink import Shrinker
from torchparity.workflows.fuzz.steering import Batch, Origin, Steering

_SMALLEST_BATCH, _RECENT_PROGRAMS, _MOST_GUESSES = 4, 64, 2
_DTYPES = {"int64", "int32", "int16", "int8", "uint8", "bool", "float16", "bfloat16"}
_REFUSAL = re.compile(r"unsupported|not (yet |currently )?(support|implement)|NotImplemented|no .* support", re.I)


@dataclass
class Search:
    checker: Checker
    known: Knowledge
    seed: int
    is_late: Callable[[], bool] = lambda: False  # After that, only what may be a finding is followed up.
    counts: Counter[str] = field(default_factory=Counter)
    operators: Counter[str] = field(default_factory=Counter)
    pairs: set[tuple[str, str]] = field(default_factory=set)
    findings: list[FuzzFinding] = field(default_factory=list)
    refusals: list[FuzzRefusal] = field(default_factory=list)
    families: Counter[str] = field(default_factory=Counter)
    last_problem: str = ""

    def __post_init__(self) -> None:
        self._steering = Steering(self.known, self.seed)
        self._error_rate = 0.02 if self.checker.backend.is_compiler else 0.1  # refusals for each recent program

    def run(self, numbers: Sequence[int]) -> None:
        """Check these programs, and some variations of earlier ones."""
        batch = {Origin(number): self._suited(generator.generate(self.seed, number)) for number in numbers}
        variations = self._steering.variations(list(batch.values()))
        self.counts.update(generated=len(batch) + len(variations), varied=len(variations))
        groups: dict[object, Batch] = {}
        for origin, program in (batch | variations).items():
            is_alone = program.tests_guards and self.checker.backend.compiles_when_called
            groups.setdefault(origin if is_alone else program.setting, {})[origin] = program
        for group in groups.values():
            self._check_in_parts(group)

    def _suited(self, program: Program) -> Program:
        """Without what the back end does not claim to do. An export has no guards, so it keeps its first numbers."""
        if not self.checker.backend.supports_training:
            program = replace(program, has_gradients=False, idle=())
        if not self.checker.backend.compiles_when_called and "number" in program.traits:
            program = edits.static(edits.with_constant_numbers(program))
            return program if evaluation.is_valid(program) else edits.static(program, samples=(0, 0))
        return program

    def _check_in_parts(self, batch: Batch) -> None:
        items = list(batch.items())
        while items:
            # An error costs a second check of its batch, so batches are small while errors are frequent.
            size, before = max(_SMALLEST_BATCH, round(0.4 / max(self._error_rate, 0.01))), len(self.refusals)
            size = len(items) if len(items) < 1.5 * size else size
            self._check(dict(items[:size]))
            self._error_rate += (len(self.refusals) - before - size * self._error_rate) / _RECENT_PROGRAMS
            items = items[size:]

    def record(self) -> FuzzData:
        return FuzzData(
            generated=self.counts["generated"],
            checked=self.counts["checked"],
            steered=self.counts["steered"],
            varied=self.counts["varied"],
            families=dict(self.families),
            reached=sorted(self._steering.reached),
            operators=dict(sorted(self.operators.items())),
            pairs=sorted(map(" ".join, self.pairs)),
            kind_pairs=sorted({" ".join(OPERATORS[name].kind for name in pair) for pair in self.pairs}),
            table_size=len(OPERATORS),
            kind_count=len(KINDS),
            findings=self.findings,
            refusals=self.refusals,
        )

    def _steered(self, batch: Batch) -> Batch:
        self.known.refresh()
        steered = {origin: self.known.steered(program) for origin, program in batch.items()}
        self.counts["steered"] += sum(steered[origin] is not program for origin, program in batch.items())
        return {origin: program for origin, program in steered.items() if program}

    def _screen(self, program: Program) -> Outcome:
        return self.checker.check(program, "screening")

    def _check(self, batch: Batch) -> None:
        if not (batch := self._steered(batch)):
            return
        joined = join(list(batch.values()))
        checked = self._screen(joined)
        if checked.is_right or checked.symptom == "wrong":
            self._steering.note(batch, checked)
        if checked.is_right:
            self._count(list(batch.values()), have_passed=True)
        elif checked.symptom == "error" and self.is_late() and len(batch) > 1:
            pass
        elif checked.symptom == "error" and self._find_refused(batch, checked):
            self.last_problem = checked.detail
            self._check(batch)
        elif len(batch) == 1:
            self._follow_up(*next(iter(batch.items())), checked)
        elif checked.symptom == "wrong" and (positions := differences(joined, checked)):
            wrong = [origin for position, origin in enumerate(batch) if position in positions]
            rest = {origin: program for origin, program in batch.items() if origin not in wrong}
            self._confirm(batch, wrong)
            if checked.cause and checked.cause.other_errors:
                self._check(rest)
            else:
                self._count(list(rest.values()), have_passed=True)
        else:
            items = list(batch.items())
            for half in (items[: len(items) // 2], items[len(items) // 2 :]):
                self._check(dict(half))

    def _count(self, programs: list[Program], *, have_passed: bool) -> None:
        self.counts["checked"] += len(programs)
        for program in programs:
            self.operators.update(program.operators)
            self.families.update(filter(None, [program.family]))
            self.pairs |= program.pairs()
        if have_passed:
            self.known.note_passed(programs)

    def _confirm(self, batch: Batch, wrong: list[Origin]) -> None:
        """Check each program alone that was wrong in its batch."""
        right = 0
        for origin in wrong:
            if self._steered({origin: batch[origin]}).get(origin) is not batch[origin]:
                continue  # An earlier one has shown its cause.
            program = batch[origin]
            shrinker = findings.without_kernels(self.checker, program)
            if shrinker:
                self._shrink(origin, shrinker)
                continue
            checked = self._screen(program)
            right += checked.is_right
            if right == len(wrong) and (together := self._screen(join(list(batch.values())))).symptom == "wrong":
                program, checked = self._fewest(list(batch.values()), together)
            self._follow_up(origin, program, checked)

    def _fewest(self, programs: list[Program], failure: Outcome) -> tuple[Program, Outcome]:
        """Of programs that fail only together, as few as still fail, as one program."""
        for program in list(programs):
            rest = [other for other in programs if other is not program]
            if rest and (checked := self._screen(join(rest))).is_like(failure):
                programs, failure = rest, checked
        return join(programs).tidied(), failure

    def _find_refused(self, batch: Batch, failure: Outcome) -> bool:
        """Try alone the steps that an error seems to name, which saves halving the batch. Whether one was refused."""
        if self.checker.backend.is_compiler and not _says_unsupported(failure):
            return False  # A compiler has a fallback for each operator, so its errors seldom come from one.
        words = _words(f"{failure.cause.lacking} {failure.cause.message}") if failure.cause else set()
        steps: dict[str, tuple[int, Program]] = {}
        for program in batch.values():
            for form, position in self.known.untried(program).items():
                with suppress(Invalid):
                    step = edits.alone(program, position)
                    names = _words(" ".join([step.operators[-1], *evaluation.aten_operators(step)])) - {"clone"}
                    steps[form] = (len(names & words) + bool(_DTYPES & words & _words(form))), step
        ranked = sorted(steps.values(), key=lambda each: -each[0])
        for score, step in ranked if len(batch) == 1 else ranked[:_MOST_GUESSES]:
            if step.arguments and (score or len(batch) == 1) and self._is_refused(step):
                return True
        return False

    def _is_refused(self, step: Program) -> bool:
        checked = self._screen(step)
        if checked.symptom != "error":
            self.known.note_passed([step])
            return False
        plain = replace(edits.static(step), has_gradients=False)
        is_refused_anyway = plain != step and (again := self._screen(plain)).symptom == "error"
        self._refuse(*((plain, again) if is_refused_anyway else (step, checked)), only_last=True)
        return True

    def _refuse(self, program: Program, checked: Outcome, *, only_last: bool = False) -> None:
        start = -1 if only_last else 0
        forms = [form.partition(": ")[2] for form in knowledge.forms(program)[start:]]
        self.refusals.append(
            FuzzRefusal(
                operators=program.operators[start:], forms=forms, marks=program.traits, error=checked.detail[:300]
            )
        )
        print(f"refused: {'; '.join(forms)}: {checked.detail[:300]}", flush=True)
        self.known.note_failed(program, only_last=only_last)
        is_plain = len(forms) == 1 and not program.traits and not re.search("int|bool|float64", forms[0])
        if is_plain and checked.cause and checked.cause.lacking:
            self.known.note_lacking(program.operators[-1])

    def _follow_up(self, origin: Origin, program: Program, checked: Outcome) -> None:
        if not checked.symptom:
            if checked.is_right:
                self._count([program], have_passed=True)
            else:
                self.last_problem = checked.detail
                print(f"program {origin} was not checked: {checked.status} at {checked.stage}: {checked.detail}")
            return
        if checked.symptom == "error" and self.is_late():
            return
        shrinker = findings.without_kernels(self.checker, program, checked)
        self._shrink(origin, shrinker or findings.on_screening(self.checker, program, checked))

    def _shrink(self, origin: Origin, shrinker: Shrinker) -> None:
        program, checked = shrinker.program, shrinker.failure
        shrinker.roughly()
        # What only a slow compiler refuses with dynamic shapes is rare, and not worth the checks that would name it.
        if not (checked.symptom == "error" and shrinker.program.is_dynamic and self.checker.backend.is_compiler):
            shrinker.operators(to_plainest=not _says_unsupported(checked) or checked.symptom != "error")
        if _is_refusal(shrinker.program, shrinker.failure):
            self.last_problem = checked.detail
            self._refuse(shrinker.program, shrinker.failure)
            if self.known.steered(program) is not program:
                self._check({origin: program})
            return
        self.known.refresh()
        finding = findings.of(origin, shrinker)
        if not self.known.is_known(finding):
            shrinker.shapes()
            if not findings.is_confirmed(shrinker):
                self._without_screening(origin, program, checked)
                return
            finding = findings.of(origin, shrinker).model_copy(update={"is_shrunk": True})
        self._count([program if checked.symptom == "wrong" else shrinker.program], have_passed=False)
        self.known.note_failed(shrinker.program, finding)
        self.findings.append(finding)
        print(f"program {origin}: {'; '.join(shrinker.program.lines())}: {shrinker.failure.detail}", flush=True)

    def _without_screening(self, origin: Origin, program: Program, screened: Outcome) -> None:
        """What was shrunk on a quicker form does not fail on the back end itself, so that has the last word."""
        checked = self.checker.check(program)
        print(f"program {origin} is checked again without screening, where it gave: {screened.detail}")
        if checked.symptom:
            self._shrink(origin, Shrinker(self.checker, program, checked))
        else:
            self._follow_up(origin, program, checked)


def _words(text: str) -> set[str]:
    """Such that ``node_max_pool2d``, ``MaxPool`` and ``max_pool2d`` have one in common."""
    return set(re.findall(r"[a-z][a-z\d]+", re.sub(r"node_|_|\dd\b", "", text.lower())))


def _says_unsupported(checked: Outcome) -> bool:
    cause = checked.cause
    return cause is not None and bool(cause.lacking or _REFUSAL.search(f"{cause.error_type} {cause.message}"))


def _is_refusal(program: Program, checked: Outcome) -> bool:
    """An error is a finding only if it comes from a combination, at fixed shapes, and does not say "unsupported"."""
    is_single = len([name for name in program.operators if name not in ("clone", "neg")]) < 2
    return checked.symptom == "error" and (is_single or program.is_dynamic or _says_unsupported(checked))
