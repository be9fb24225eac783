"""Examples as they were loaded, from whatever source: which columns count, and which rows are held out."""

import random
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchparity.common.errors import UsageError, nearest
from torchparity.common.tables import column_name
from torchparity.workflows.finetune.tasks import IMAGES, LANGUAGE, Setup

_TEXT_COLUMNS = (
    ("sentence1", "sentence2"), ("text1", "text2"), ("premise", "hypothesis"), ("question1", "question2"),
    ("question", "sentence"), ("text",), ("sentence",), ("content",),
)  # fmt: skip
_IMAGE_COLUMNS = (("image",), ("img",), ("file_name",), ("path",))
_LABEL_COLUMNS = (("label",), ("labels",), ("class",), ("target",))
_HELD_OUT_SHARE = 0.2
_FEWEST_EXAMPLES = 10


@dataclass(frozen=True)
class Examples:
    """An input is a tuple of one or two texts, or an image. It is fetched only when a batch needs it."""

    fetch: Callable[[int], Any]
    rows: Sequence[int]
    labels: Sequence[str] = ()  # one for each row; a language model has none

    @classmethod
    def of(cls, inputs: Sequence[Any], labels: Sequence[str] = ()) -> "Examples":
        return cls(inputs.__getitem__, range(len(inputs)), labels)

    def __len__(self) -> int:
        return len(self.rows)

    def input(self, index: int) -> Any:
        return self.fetch(self.rows[index])

    def pick(self, indices: Sequence[int]) -> "Examples":
        labels = [self.labels[index] for index in indices] if self.labels else ()
        return Examples(self.fetch, [self.rows[index] for index in indices], labels)

    def shuffled(self) -> "Examples":
        """In an order that is the same for every seed, so that all are scored on the same examples."""
        return self.pick(random.Random(0).sample(range(len(self)), len(self)))


@dataclass(frozen=True)
class Corpus:
    train: Examples
    held_out: Examples | None = None
    notes: list[str] = field(default_factory=list)
    image_shape: tuple[int, int, int] = (3, 32, 32)  # for the small model

    def labelled_splits(self, where: str) -> tuple[Examples, Examples, list[str]]:
        """The examples to train on, those to score on, and the classes."""
        train, held_out = self.train, self.held_out
        if len(train) < _FEWEST_EXAMPLES:
            raise UsageError(f"{where} has {len(train)} example(s) to train on; it needs at least {_FEWEST_EXAMPLES}")
        if not held_out:
            mixed, count = train.shuffled(), round(len(train) * _HELD_OUT_SHARE)
            held_out, train = mixed.pick(range(count)), mixed.pick(range(count, len(mixed)))
        classes = sorted({*self.train.labels, *held_out.labels}, key=lambda name: (not name.isdigit(), name.zfill(20)))
        if len(set(train.labels)) < 2:
            raise UsageError(f"{where} has one class only, {train.labels[0]!r}; it needs two or more")
        if len(classes) > max(2, (len(train) + len(held_out)) // 2):
            raise UsageError(f"{where} has {len(classes)} different labels, too many for classes; see --label-column")
        if not set(train.labels) & set(held_out.labels):
            raise UsageError(
                f"{where} has other labels for training, such as {train.labels[0]!r}, "
                f"than for evaluation, such as {held_out.labels[0]!r}"
            )
        return train, held_out.shuffled(), classes


def label_text(value: object) -> str:
    """A label as its class, however a spreadsheet has spelt it.

    Example:
        >>> label_text(" Spam "), label_text(1.0), label_text("1,00"), label_text(None)
        ('spam', '1', '1', '')
    """
    text = "" if value is None else " ".join(str(value).casefold().split())
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", text)


def columns(present: Collection[str], setup: Setup, where: str) -> tuple[list[str], str | None]:
    """The columns of the inputs, and that of the label, as ``present`` spells them."""
    spelling = {column_name(name): name for name in present if name}

    def find(kind: str, given: Sequence[str], usual: Sequence[Sequence[str]], flag: str) -> list[str]:
        for option in [given] if given else usual:
            if all(column_name(name) in spelling for name in option):
                return [spelling[column_name(name)] for name in option]
        listed = ", ".join(repr(name[:40]) for name in list(spelling.values())[:12]) or "none"
        if not given:
            raise UsageError(f"{where} has no {kind} column; its columns are {listed}. {flag}")
        missing = next(name for name in given if column_name(name) not in spelling)
        hint = f" Did you mean {match!r}?" if (match := nearest(missing, spelling.values())) else ""
        raise UsageError(f"{where} has no column {missing!r}; its columns are {listed}.{hint}")

    if setup.task == IMAGES:
        inputs = find("image", (), _IMAGE_COLUMNS, "Call it 'image'")
    else:
        inputs = find("text", setup.text_columns, _TEXT_COLUMNS, "Name it with --text-column")
    if setup.task == LANGUAGE:
        return inputs, None
    given = [setup.label_column] if setup.label_column else []
    return inputs, find("label", given, _LABEL_COLUMNS, "Name it with --label-column")[0]
