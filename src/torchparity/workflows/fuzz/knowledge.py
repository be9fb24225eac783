"""What the workers of one run have learnt about the back end, and how that steers them.

They share it through a file to which each appends lines.
"""

import functools
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from torchparity.results.payloads import FuzzFinding
from torchparity.workflows.fuzz import causes
from torchparity.workflows.fuzz.programs import edits, evaluation
from torchparity.workflows.fuzz.programs.evaluation import Invalid
from torchparity.workflows.fuzz.programs.operators import OPERATORS, VIEW_KINDS
from torchparity.workflows.fuzz.programs.program import Program

# An operator that has failed on float32 in this many forms is avoided there in every form that has not passed.
# A finding counts twice. On another dtype one is enough, since the dtype is then the likely cause.
_MOST_FAILED_FORMS = 4
_DTYPE = re.compile(r"float64|int64|int32|bool|float32")


class _Lesson(BaseModel):
    passed: list[str] = []
    avoided: list[list[str]] = []  # forms that fail together
    lacking: str = ""  # an operator that the back end says it does not have
    finding: FuzzFinding | None = None


@functools.lru_cache(maxsize=256)
def forms(program: Program) -> list[str]:
    """Each step without its sizes and constants, such as ``sum: int32.sum(_, keepdim=True)``."""
    values, found = evaluation.run(program), []
    for step in program.steps:
        dtypes = [str(values[name].dtype).removeprefix("torch.") for name in step.operands]
        text = re.sub(r"(?<![\w{])-?\d[\d.e-]*(, -?\d+)*,?", "_", step.template).format(*dtypes)
        found.append(f"{step.operator}: {text}")
    return found


def _family(form: str) -> tuple[str, str, bool]:
    """A form's operator, the first dtype in it, and whether it needs dynamic shapes or gradients to fail."""
    operator, _, text = form.partition(":")
    return operator, _DTYPE.findall(text)[0], " with " in text


def _keywords(form: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+=[\w'-]+", form))


def _setting(program: Program) -> str:
    return " with dynamic shapes" * program.is_dynamic + " with gradients" * program.has_gradients


class Knowledge:
    def __init__(self, path: Path) -> None:
        path.touch()
        self._path, self._read = path, 0
        self._passed: set[str] = set()
        self._avoided: set[frozenset[str]] = set()
        self._failures: Counter[tuple[str, str, bool]] = Counter()  # of single forms
        self._lacking: set[str] = set()
        self._bad_keywords: set[tuple[str, frozenset[str]]] = set()  # with which an operator has failed by itself
        self.findings: list[FuzzFinding] = []

    def refresh(self) -> None:
        with self._path.open("rb") as file:
            file.seek(self._read)
            lines = [line for line in file if line.endswith(b"\n")]
        self._read += sum(map(len, lines))
        for lesson in map(_Lesson.model_validate_json, lines):
            self._passed.update(lesson.passed)
            self._avoided.update(map(frozenset, lesson.avoided))
            for group in (group for group in lesson.avoided if len(group) == 1):
                self._failures[_family(group[0])] += 2 if lesson.finding else 1
            self._lacking.add(lesson.lacking)
            singles = (group[0] for group in lesson.avoided if len(group) == 1 and " with " not in group[0])
            self._bad_keywords |= {(_family(form)[0], _keywords(form)) for form in singles if _keywords(form)}
            self.findings += filter(None, [lesson.finding])

    def _tell(self, lesson: _Lesson) -> None:
        with self._path.open("ab", buffering=0) as file:
            file.write(f"{lesson.model_dump_json()}\n".encode())
        self.refresh()

    def note_passed(self, programs: list[Program]) -> None:
        passed = {form + _setting(program) for program in programs for form in forms(program)}
        self._tell(_Lesson(passed=sorted(passed - self._passed)))

    def note_failed(self, program: Program, finding: FuzzFinding | None = None, *, only_last: bool = False) -> None:
        group = [form + _setting(program) for form in forms(program)[-1 if only_last else 0 :]]
        self._tell(_Lesson(avoided=[group], finding=finding and finding.model_copy(update={"program": {}})))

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
            original = program
            while program.steps and (unwanted := self._unwanted(program)):
                program = edits.without(program, unwanted.__contains__)
            if program is original or (program.steps and program.arguments and evaluation.is_valid(program)):
                return program
        return None

    def _unwanted(self, program: Program) -> set[int]:
        plain, setting, unwanted = forms(program), _setting(program), set()
        present = {form + suffix: position for position, form in enumerate(plain) for suffix in ("", setting)}
        for group in self._avoided:
            if group <= present.keys():
                unwanted.add(max(present[form] for form in group))
        for position, form in enumerate(plain):
            operator, dtype, _ = _family(form)
            failures = sum(self._failures[family] for family in {_family(form), _family(form + setting)})
            is_hopeless = operator in self._lacking or failures >= (_MOST_FAILED_FORMS if dtype == "float32" else 1)
            is_hopeless |= any(name == operator and words <= _keywords(form) for name, words in self._bad_keywords)
            if is_hopeless and form + setting not in self._passed:
                unwanted.add(position)
        for finding in self.findings:
            is_possible = all(mark in setting for mark in finding.marks if mark in ("dynamic", "gradient"))
            if is_possible and finding.pairs and set(finding.pairs) <= program.pairs():
                unwanted |= {i for i, name in enumerate(program.operators) if name == finding.operators[-1]}
            if is_possible and finding.operators == [
                "unsqueeze",
                "neg_",
            ]:  # These two stand for any view and any write.
                views = {step.name for step in program.steps if OPERATORS[step.operator].kind in VIEW_KINDS}
                unwanted |= {i for i, step in enumerate(program.steps) if not step.name and step.result in views}
        return unwanted
