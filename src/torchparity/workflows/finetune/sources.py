"""Where a data set comes from: with the packages, from the user's files, or through ``datasets``."""

import random
from pathlib import Path
from typing import Any

from torchparity.common.errors import UsageError, describe, nearest
from torchparity.data import images
from torchparity.workflows.finetune import local_data
from torchparity.workflows.finetune.corpus import Corpus, Examples, columns, label_text
from torchparity.workflows.finetune.plan import local_path
from torchparity.workflows.finetune.tasks import DIGITS, HUB_DATA, IMAGES, LANGUAGE, PYTHON_DOCS, TASKS, Setup

# Topics of `pydoc_data.topics`, by the part of the manual that they come from.
_CHAPTERS = {
    "statements": ("compound", "assignment", "import", "raise", "execmodel"),
    "data model": ("specialnames", "types", "objects"),
    "built-in types": ("string-methods", "formatstrings", "typesseq", "typesmapping"),
    "debugger": ("debugger",),
}
_FEWEST_WORDS, _PASSAGE_WORDS = 8, 24


def load(setup: Setup) -> Corpus:
    if setup.dataset == DIGITS:
        return _digits()
    if setup.dataset == PYTHON_DOCS:
        return _python_docs(setup.task)
    path = local_path(setup.dataset)
    if path and not _is_parquet(path):
        return local_data.load(path, setup)
    return _through_datasets(setup, path)


def _digits() -> Corpus:
    from PIL import Image
    from sklearn.datasets import load_digits

    digits = load_digits()
    pictures = [Image.fromarray((image * 255 / 16).astype("uint8")).convert("RGB") for image in digits.images]
    note = "built-in data, with no download: scikit-learn's handwritten digits, of 8 x 8 pixels"
    return Corpus(Examples.of(pictures, [str(label) for label in digits.target]), None, [note], (1, 8, 8))


def _python_docs(task: str) -> Corpus:
    """Topics repeat each other, so each paragraph is taken once, and is held out whole or not at all."""
    from pydoc_data.topics import topics

    chapter_of: dict[str, str] = {}
    for chapter, members in ({"": sorted(topics)} if task == LANGUAGE else _CHAPTERS).items():
        for paragraph in (text for topic in members for text in topics.get(topic, "").split("\n\n")):
            if len(words := paragraph.split()) >= _FEWEST_WORDS:
                chapter_of.setdefault(" ".join(words), chapter)
    paragraphs = random.Random(0).sample(list(chapter_of), len(chapter_of))
    cut = len(paragraphs) // 5

    def examples(texts: list[str]) -> Examples:
        if task == LANGUAGE:
            return Examples.of([(text,) for text in texts])
        passages = [
            (" ".join(words[start : start + _PASSAGE_WORDS]), chapter_of[text])
            for text, words in ((text, text.split()) for text in texts)
            for start in range(0, len(words) - _FEWEST_WORDS + 1, _PASSAGE_WORDS)
        ]
        return Examples.of([(passage,) for passage, _ in passages], [chapter for _, chapter in passages])

    what = "its English text" if task == LANGUAGE else "which chapter a passage is from"
    note = f"built-in data, with no download: Python's own documentation ({what})"
    return Corpus(examples(paragraphs[cut:]), examples(paragraphs[:cut]), [note])


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet" or any([*path.glob("*.parquet"), *path.glob("data/*.parquet")])


def _through_datasets(setup: Setup, path: Path | None) -> Corpus:
    import datasets

    name, _, configuration = setup.dataset.partition(":")
    try:
        if path and path.is_file():
            splits = datasets.load_dataset("parquet", data_files=str(path))
        else:
            splits = datasets.load_dataset(
                *([str(path)] if path else HUB_DATA.get(name, (name, configuration or None)))
            )
    except Exception as error:
        spec = TASKS[setup.task]
        match = None if "/" in name else nearest(name, [spec.standard_data, spec.built_in_data])
        advice = f"Did you mean {match!r}?" if match and match != name else ""
        advice = advice or f"--dataset also takes a file or folder, or {spec.built_in_data}, which needs no download"
        error.__cause__ = None  # The outer message says what is wrong; the inner one is about HTTP.
        raise UsageError(f"cannot load the data set {setup.dataset}: {describe(error, 300)} {advice}") from None
    if not (train := next((splits[name] for name in images.TRAIN_NAMES if name in splits), None)):
        raise UsageError(f"{setup.dataset} has no examples to train on; its splits are {', '.join(splits)}")
    # A benchmark's test split often has its labels withheld, and then counts as empty.
    others = [split for start in images.EVALUATION_NAMES for name, split in splits.items() if name.startswith(start)]
    return Corpus(_examples(train, setup), next(filter(None, (_examples(split, setup) for split in others)), None))


def _examples(split: Any, setup: Setup) -> Examples:
    input_columns, label_column = columns(setup).choose(split.column_names, setup.dataset)
    inputs = split.select_columns(input_columns)

    def fetch(index: int) -> Any:
        values = [inputs[index][name] for name in input_columns]
        if setup.task != IMAGES:
            return tuple("" if value is None else str(value) for value in values)
        if not hasattr(values[0], "convert"):
            raise UsageError(f"the column {input_columns[0]!r} of {setup.dataset} does not hold images")
        return images.to_rgb(values[0])

    if label_column is None:
        return Examples(fetch, range(len(split)))
    unlabelled = (None, -1) if hasattr(split.features[label_column], "names") else (None,)
    labels = {row: label_text(value) for row, value in enumerate(split[label_column][:]) if value not in unlabelled}
    return Examples(fetch, list(labels), list(labels.values()))
