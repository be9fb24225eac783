"""Which columns of a table hold the inputs and the label."""

from collections.abc import Sequence
from dataclasses import dataclass

from torchparity.common.errors import UsageError, nearest
from torchparity.common.tables import column_name

TEXTS = (
    "sentence1 sentence2", "text1 text2", "premise hypothesis", "question1 question2", "question context",
    "question sentence", "question passage", "query passage",
    "text", "sentence", "prompt", "review", "content", "question", "input",
)  # fmt: skip
LABELS = ("label", "labels")
_MOST_LISTED = 12


@dataclass(frozen=True)
class Columns:
    inputs: Sequence[str] = ()  # as the user has named them
    label: str | None = None
    flag: str = "--column"
    usual_inputs: Sequence[str] = TEXTS
    usual_labels: Sequence[str] = LABELS
    needs_label: bool = False
    may_be_empty: bool = False  # of an input

    def count_known(self, cells: Sequence[str]) -> int:
        """How many of these cells name a column that is looked for."""
        inputs = self.inputs or " ".join(self.usual_inputs).split()
        labels = [self.label] if self.label else self.usual_labels
        return len(set(map(column_name, cells)) & set(map(column_name, [*inputs, *labels])))

    def choose(self, names: Sequence[str], where: str) -> tuple[list[str], str | None]:
        """The columns of the inputs, and that of the label if there is one, as ``names`` spells them."""
        label = next(iter(_find(names, [self.label] if self.label else [], self.usual_labels, where)), None)
        if self.needs_label and label is None:
            raise UsageError(
                f"{where} has no label column; its columns are {listed(names)}. Name it with --label-column"
            )
        others = [name for name in names if name and name != label]
        inputs = _find(names if self.inputs else others, self.inputs, self.usual_inputs, where)
        if not inputs and len(others) != 1:
            how = f"name the model's input with {self.flag}, once for each column that it takes"
            raise UsageError(f"{where} has the columns {listed(names)}; {how}")
        return inputs or _find(names, others, (), where), label


def listed(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:40]) for name in names[:_MOST_LISTED]) or "none"
    return f"{shown} and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else shown


def _find(names: Sequence[str], given: Sequence[str], usual: Sequence[str], where: str) -> list[str]:
    present = set(map(column_name, names))
    wanted = given or next((option.split() for option in usual if set(option.split()) <= present), [])
    found = []
    for name in wanted:
        matches = [each for each in names if column_name(each) == column_name(name)]
        if given and name in matches:
            matches = [each for each in matches if each == name]
        if len(matches) > 1:
            raise UsageError(
                f"{where}: two columns are called {name!r}: {listed(matches)}; name one exactly, or rename one"
            )
        if not matches:
            match = nearest(name, names)
            hint = f" Did you mean {match!r}?" if match else ""
            raise UsageError(f"{where} has no column {name!r}; its columns are {listed(names)}.{hint}")
        found += matches
    return found
