"""The text of a data file. It is Unicode or in the encoding that the user names, and no code page is guessed."""

import codecs
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from torchparity.common.errors import UsageError

_USUAL = (
    *(f"cp{number}" for number in (*range(1250, 1259), 874, 932, 949)),
    *("gb18030", "big5hkscs", "euc-jp", "koi8-r"),
    *(f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")),
)
_UNDECODED = re.compile("[\udc80-\udcff]")


def check_encoding(name: str | None) -> None:
    try:
        "a".encode(name or "utf-8")
    except (LookupError, ValueError):
        raise UsageError(f"unknown encoding {name!r}; it takes Python's names, such as cp1250 or gbk") from None


def lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    try:
        used = _encoding(path, encoding)
        with path.open(encoding=used, errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if "\0" in line:
                    raise UsageError(f"{path}, line {number} is not text: it has a NUL character")
                if _UNDECODED.search(line):
                    likely = _likely("".join([line, *itertools.islice(file, 1000)]).encode(used, "surrogateescape"))
                    raise UsageError(
                        f"{path}, line {number} is not text in {used}. It may be in {likely}, but that cannot be "
                        f"told for sure: name the encoding, as in --encoding {likely}, or save the file as UTF-8"
                    )
                yield line.removeprefix("\ufeff").removesuffix("\x1a")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None


def read(path: Path, encoding: str | None = None) -> str:
    return "".join(lines(path, encoding))


def _encoding(path: Path, given: str | None) -> str:
    """A file that shows itself to be Unicode is read so, since a folder may hold both kinds."""
    with path.open("rb") as file:
        beginning = file.read(2**20)
    if b"\0" in beginning or beginning.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        likely = _likely(beginning)
        return likely if likely.startswith(("utf-16", "utf-32")) else given or "utf-8"
    decoded = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(beginning)
    return given if given and (decoded.isascii() or _UNDECODED.search(decoded)) else "utf-8"


def _likely(data: bytes) -> str:
    import chardet

    return (chardet.detect(data, include_encodings=_USUAL)["encoding"] or "windows-1252").lower()
