"""Examples as they were loaded, from whatever source: which columns count, and which rows are held out."""

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torchparity.common.errors import UsageError
from torchparity.data.columns import LABELS, Columns
from torchparity.workflows.finetune.tasks import IMAGES, LANGUAGE, Setup

_IMAGE_COLUMNS = ("image", "img", "file_name", "path")
_LABEL_COLUMNS = (*LABELS, "class", "target")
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


def columns(setup: Setup) -> Columns:
    texts = Columns(setup.text_columns, None, "--text-column", usual_labels=(), may_be_empty=True)
    if setup.task == LANGUAGE:
        return texts
    labelled = replace(texts, label=setup.label_column, usual_labels=_LABEL_COLUMNS, needs_label=True)
    if setup.task == IMAGES:
        return replace(labelled, inputs=(), flag="the heading 'image'", usual_inputs=_IMAGE_COLUMNS)
    return labelled
