"""A failure's signature: which outputs are wrong and how, and which errors were raised.

It leaves out what changes from run to run, so that a known failure is recognised and does not hide a new one.
"""

import math
import re
from collections.abc import Iterable, Mapping

ERROR = "error"
_GROWTH = 30  # An error of up to this many times the recorded one is the same failure.
_WORDS = 8


def size(relative_error: float) -> str:
    """An error, as a share of the output's largest value, to the nearest power of ten.

    Example:
        >>> size(0.0042)
        '1e-02'
    """
    return f"{10 ** round(math.log10(min(max(relative_error, 1e-30), 1e30))):.0e}"


def words(message: str) -> list[str]:
    """The words of an error's text that do not change with the names and sizes in a graph, or the order of a set."""
    plain = re.sub(r"\w+(?: \| \w+)+|\(.*?\)|\[.*?\]|(?<!\w)'.*?'|\".*?\"|`.*?`", " ", message)
    return re.findall(r"(?<!\S)([A-Za-z]+)[,.:;!]?(?!\S)", plain)


def of_error(error_type: str, message: str) -> str:
    operator = re.findall(r"\b(?:aten|prims?|torchvision|quantized)(?:::|\.)\w+", message)[:1]
    return " ".join([error_type, *words(message)[:_WORDS], *operator]).strip()


def join(differences: Mapping[str, str], errors: Iterable[str]) -> str:
    parts = [*differences.items(), *((ERROR, error) for error in sorted(set(errors)))]
    return "; ".join(f"{_clean(name)}: {_clean(how)}" for name, how in parts)


def _clean(text: str) -> str:
    return re.sub(r"(\s|;|:(?=\s))+", " ", text).strip()


def _parts(text: str) -> list[tuple[str, str]]:
    parts = (part.strip().casefold().partition(": ") for part in text.split(";") if part.strip())
    return [(name.strip(), how.strip()) for name, _, how in parts]


def _is_same(recorded: str, now: str) -> bool:
    try:
        return float(now) <= _GROWTH * float(recorded)
    except ValueError:
        return recorded in ("", now)


def news(recorded: str, now: str) -> list[str]:
    """The parts of a signature that the recorded one does not have. An empty recorded one accepts anything.

    Example:
        >>> news("out.aux: 1e-03", "out.aux: 1e-02; out.logits: 1e+00")
        ['out.logits: 1e+00']
    """
    known = _parts(recorded)
    return [
        part.strip()
        for part in (now.split(";") if known else [])
        for name, how in _parts(part)
        if not any(name == old_name and _is_same(old_how, how) for old_name, old_how in known)
    ]
