"""What the workers of one run have learnt about the back end, and how that steers them.

They share it through a file to which each appends lines.
"""

import functools
import itertools
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from torchparity.results.payloads import FuzzFinding
from torchparity.workflows.fuzz import causes
from torchparity.workflows.fuzz.programs import edits, evaluation
from torchparity.workflows.fuzz.programs.defined import Invalid
from torchparity.workflows.fuzz.programs.operators import OPERATORS, VIEW_KINDS
from torchparity.workflows.fuzz.programs.program import CONDITIONS, UNUSUAL_DTYPES, Program

# An operator that has failed on float32 in this many forms is avoided there in every form that has not passed.
# A finding counts twice. On another dtype one is enough, since the dtype is then the likely cause.
_MOST_FAILED_FORMS = 4
# An unusual dtype is treated likewise once this many operators have been refused on it, if that is a third of all.
_MOST_REFUSED_ON_A_DTYPE = 6
_DTYPE = re.compile(r"b?float\d+|u?int\d+|bool")


class _Lesson(BaseModel):
    passed: list[str] = []
    avoided: list[list[str]] = []  # forms that fail together
    lacking: str = ""  # an operator that the back end says it does not have
    finding: FuzzFinding | None = None
    reached: list[str] = []


@functools.lru_cache(maxsize=256)
def forms(program: Program) -> list[str]:
    """Each step without its sizes and constants, such as ``sum: int32.sum(_, keepdim=True)``."""
    values, found = evaluation.run(program), []
    for step in program.steps:
        dtypes = [str(values[name].dtype).removeprefix("torch.") for name in step.operands]
        text = re.sub(r"(?<![\w{])-?\d[\d.e-]*(, -?\d+)*,?", "_", step.template).format(*dtypes)
        found.append(f"{step.operator}: {text}")
    return found


def _family(form: str) -> tuple[str, str, str]:
    """A form's operator, the first dtype in it, and the conditions that it needs to fail."""
    operator, _, text = form.partition(":")
    return operator, _DTYPE.findall(text)[0], text.partition(" with ")[2]


def _keywords(form: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+=[\w'-]+", form))


def _settings(program: Program) -> list[str]:
    """Each choice of its conditions as the ending of a form, from none to all."""
    conditions = [f" with {trait}" for trait in program.traits if trait in CONDITIONS]
    counts = range(len(conditions) + 1)
    return ["".join(chosen) for count in counts for chosen in itertools.combinations(conditions, count)]


def _setting(program: Program) -> str:
    return _settings(program)[-1]


class Knowledge:
    def __init__(self, path: Path) -> None:
        path.touch()
        self._path, self._read = path, 0
        self._passed: set[str] = set()
        self._avoided: set[frozenset[str]] = set()
        self._failures: Counter[tuple[str, str, str]] = Counter()  # of single forms
        self._lacking: set[str] = set()
        self._bad_keywords: set[tuple[str, frozenset[str]]] = set()  # with which an operator has failed by itself
        self._refused_on: Counter[str] = Counter()  # by dtype
        self._passed_on: dict[str, set[str]] = {dtype: set() for dtype in UNUSUAL_DTYPES}
        self.findings: list[FuzzFinding] = []
        self.reached: set[str] = set()

    def refresh(self) -> None:
        with self._path.open("rb") as file:
            file.seek(self._read)
            lines = [line for line in file if line.endswith(b"\n")]
        self._read += sum(map(len, lines))
        for lesson in map(_Lesson.model_validate_json, lines):
            self._passed.update(lesson.passed)
            self.reached.update(lesson.reached)
            for operator, dtype, _ in map(_family, lesson.passed):
                self._passed_on.get(dtype, set()).add(operator)
            self._avoided.update(map(frozenset, lesson.avoided))
            for group in (group for group in lesson.avoided if len(group) == 1):
                self._failures[_family(group[0])] += 2 if lesson.finding else 1
                self._refused_on[_family(group[0])[1]] += not lesson.finding
            self._lacking.add(lesson.lacking)
            singles = (group[0] for group in lesson.avoided if len(group) == 1 and " with " not in group[0])
            self._bad_keywords |= {(_family(form)[0], _keywords(form)) for form in singles if _keywords(form)}
            self.findings += filter(None, [lesson.finding])

    def _tell(self, lesson: _Lesson) -> None:
        with self._path.open("ab", buffering=0) as file:
            file.write(f"{lesson.model_dump_json()}\n".encode())
        self.refresh()

    def note_passed(self, programs: list[Program]) -> None:
        passed = {form + setting for each in programs for setting in [_setting(each)] for form in forms(each)}
        self._tell(_Lesson(passed=sorted(passed - self._passed)))

    def note_failed(self, program: Program, finding: FuzzFinding | None = None, *, only_last: bool = False) -> None:
        group = [form + _setting(program) for form in forms(program)[-1 if only_last else 0 :]]
        if finding and "alias" in finding.marks:
            group = []  # It may hang on a constant, as in `x * 1`, which a form leaves out.
        brief = finding and finding.model_copy(update={"program": {}})
        self._tell(_Lesson(avoided=[group] if group else [], finding=brief))

    def note_reached(self, entries: set[str]) -> None:
        self._tell(_Lesson(reached=sorted(entries - self.reached)))

    def note_lacking(self, operator: str) -> None:
        self._tell(_Lesson(lacking=operator))

    def is_known(self, finding: FuzzFinding) -> bool:
        """Whether its cause has been shrunk to as few operators already."""
        return any(
            causes.is_same(finding, old) and len(old.operators) <= len(finding.operators) for old in self.findings
        )

    def untried(self, program: Program) -> dict[str, int]:
        """The forms of a program that have not yet passed, each with the position of a step."""
        own = {form + _setting(program): position for position, form in enumerate(forms(program))}
        return {form: position for form, position in own.items() if form not in self._passed}

    def steered(self, program: Program) -> Program | None:
        """The program without what the back end refuses or is known to get wrong. None if nothing is left."""
        with suppress(Invalid):
            original, marks = program, {mark for finding in self.findings for mark in finding.marks}
            if "partial_loss" in marks and program.idle:
                program = replace(program, idle=())
            while program.steps and (unwanted := self._unwanted(program)):
                program = edits.without(program, unwanted.__contains__)
            if program is original or (program.steps and program.arguments and evaluation.is_valid(program)):
                return program
        return None

    def _unwanted(self, program: Program) -> set[int]:
        plain, settings, unwanted = forms(program), _settings(program), set()
        setting, traits = settings[-1], program.traits
        present = {form + suffix: position for position, form in enumerate(plain) for suffix in settings}
        for group in self._avoided:
            if group <= present.keys():
                unwanted.add(max(present[form] for form in group))
        for position, form in enumerate(plain):
            operator, dtype, _ = _family(form)
            failures = sum(self._failures[_family(form + suffix)] for suffix in settings)
            is_hopeless = operator in self._lacking or failures >= (_MOST_FAILED_FORMS if dtype == "float32" else 1)
            if dtype in UNUSUAL_DTYPES:
                is_hopeless |= self._refused_on[dtype] >= max(_MOST_REFUSED_ON_A_DTYPE, len(self._passed_on[dtype]) / 2)
            is_hopeless |= any(name == operator and words <= _keywords(form) for name, words in self._bad_keywords)
            if is_hopeless and form + setting not in self._passed:
                unwanted.add(position)
        for finding in self.findings:
            is_possible = all(mark in traits for mark in finding.marks if mark in (*UNUSUAL_DTYPES, *CONDITIONS))
            is_neutral = "alias" in finding.marks and OPERATORS[finding.operators[-1]].kind == "neutral"
            has_pairs = finding.pairs and set(finding.pairs) <= program.pairs()
            if is_possible and (is_neutral or has_pairs):
                unwanted |= {i for i, name in enumerate(program.operators) if name == finding.operators[-1]}
            if is_possible and finding.operators == ["unsqueeze", "neg_"]:  # These stand for any view and any write.
                views = {step.name for step in program.steps if OPERATORS[step.operator].kind in VIEW_KINDS}
                unwanted |= {i for i, step in enumerate(program.steps) if not step.name and step.result in views}
        return unwanted
