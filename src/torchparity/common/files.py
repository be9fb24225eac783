"""Reading a user's text file, writing a file without ever leaving half of one, and naming files."""

import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from torchparity.common.errors import UsageError

MAX_TEXT_BYTES = 32 * 2**20
# Those that editors and spreadsheets save in. Among all encodings, a short text would often be guessed wrongly.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252", "cp1251", "gb18030", "big5hkscs", "cp932", "cp949")


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """A text file in any common encoding, with any line ending."""
    import chardet

    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
        if len(data) > limit:
            raise UsageError(f"{path} is larger than the limit of {limit // 2**20} MiB")
        text = data.decode(chardet.detect(data, max_bytes=limit, include_encodings=_ENCODINGS)["encoding"] or "utf-8")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(f"{path} is not a text file; save it as CSV or plain text in UTF-8")
    return re.sub(r"\r+\n?", "\n", text).removesuffix("\x1a")


def write_text(path: Path, text: str | Iterable[str]) -> None:
    """Replace ``path`` in one step, so that a crash or a full disk leaves the old file whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.writelines([text] if isinstance(text, str) else text)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def digest(path: Path) -> str:
    """A hash of a file, or of every file in a folder."""
    total = hashlib.sha256()
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.is_file() and not any(part.startswith(".") for part in file.relative_to(path).parts):
            with file.open("rb") as stream:
                total.update(hashlib.file_digest(stream, "sha256").digest())
    return total.hexdigest()[:16]


def near(path: Path) -> str:
    """An absolute path, from the current folder if it lies within."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def safe_name(text: str) -> str:
    """A short file name that any file system and artifact store accepts, unique to ``text``."""
    stem = re.sub(r"[^A-Za-z0-9._-]+", "_", text).strip("._-")[:120]
    return f"{stem}-{hashlib.sha256(text.encode(errors='backslashreplace')).hexdigest()[:8]}"
