"""The user's own data: CSV, JSON Lines, plain text, and folders of these or of images."""

from pathlib import Path

from torchparity.common.errors import UsageError
from torchparity.data import images, records, text
from torchparity.workflows.finetune.corpus import Corpus, Examples, columns, label_text
from torchparity.workflows.finetune.tasks import IMAGES, LANGUAGE, Setup

_TEXTS = (".txt", ".md", ".rst", ".raw", "")
_IMAGES_CHECKED = 2000


def load(path: Path, setup: Setup) -> Corpus:
    notes: dict[str, None] = {}
    train = _split(path, images.TRAIN_NAMES) if path.is_dir() else None
    held_out = _split(path, images.EVALUATION_NAMES) if train else None
    examples = _part(train or path, setup, notes)
    return Corpus(examples, _part(held_out, setup, notes) if held_out else None, list(notes))


def _split(folder: Path, names: tuple[str, ...]) -> Path | None:
    files = {path.stem.casefold(): path for path in sorted(folder.iterdir()) if path.is_file()}
    known = {stem: path for stem, path in files.items() if path.suffix.lower() in (*records.SUFFIXES, *_TEXTS)}
    return next((known[name] for name in names if name in known), None) or images.split_folder(folder, names)


def _part(path: Path, setup: Setup, notes: dict[str, None]) -> Examples:
    if not path.is_dir():
        return _file(path, setup, notes)
    if setup.task == IMAGES:
        files, labels = zip(*images.labelled(path, notes), strict=True)
        return _pictures(list(files), [label_text(label) for label in labels])
    texts = images.files_of(path, _TEXTS, notes, in_classes=setup.task != LANGUAGE)
    if not texts:
        layout = "text files" if setup.task == LANGUAGE else "text files in a folder for each class"
        raise UsageError(f"{path} has neither train.csv, train.jsonl nor {layout}")
    classes = [] if setup.task == LANGUAGE else [label_text(file.relative_to(path).parts[0]) for file in texts]
    return Examples.of([(text.read(file, setup.encoding),) for file in texts], classes)


def _pictures(files: list[Path], labels: list[str]) -> Examples:
    for file in files[:: 1 + len(files) // _IMAGES_CHECKED]:
        images.check(file)
    return Examples(lambda index: images.read(files[index]), range(len(files)), labels)


def _file(path: Path, setup: Setup, notes: dict[str, None]) -> Examples:
    suffix, wanted = path.suffix.lower(), columns(setup)
    if suffix in _TEXTS and setup.task == LANGUAGE:
        return Examples.of([(text.read(path, setup.encoding),)])
    if suffix not in (*records.SUFFIXES, ".txt"):
        raise UsageError(f"{path} is not a kind of file for {setup.task}; save it as CSV or JSON Lines")
    inputs, labels = [], []
    for example in records.examples(path, wanted, setup.encoding, notes):
        if any(isinstance(value, list | dict) for value in (*example.value, example.label)):
            raise UsageError(f"{example.where}: a text or a label must be one value, not a list or an object")
        inputs.append(tuple(str(value).encode(errors="replace").decode() for value in example.value))
        if wanted.needs_label:
            if example.label is None:
                raise UsageError(f"{example.where}: the label is empty")
            labels.append(label_text(example.label))
    if not inputs:
        raise UsageError(f"{path} has no examples")
    if setup.task == IMAGES:
        return _pictures([path.parent / name.replace("\\", "/") for (name,) in inputs], labels)
    return Examples.of(inputs, labels)
