"""A failure's signature: which outputs are wrong and how, and which errors were raised.

It leaves out what changes from run to run, so that a known failure is recognised and does not hide a new one.
"""

import math
import re
from collections.abc import Iterable, Mapping

ERROR = "error"
# Where an input comes from. A failure on one of these does not excuse a failure on one that is listed before it.
EXAMPLE, GIVEN, GENERATED = ORIGINS = ("example", "given input", "generated input")
DTYPE, DTYPE_AND_VALUES = "dtype", "dtype and values"
ON_GENERATED = " (on a generated input)"  # after an error
_GROWTH = 5  # An error of up to this many times the recorded one is the same failure.
_GROWTH_OF_POWERS = 32  # The same for a bare size, which format 2 rounded to a power of ten.
_WORDS = 8
_BY_ORIGIN = re.compile(r"(.*?) \[(.*)\]")
_MEASURED = re.compile(r"(\S+) \(accepted (down|up) to (\S+)\)")


def size(relative_error: float) -> str:
    """An error, as a share of the output's largest value.

    Example:
        >>> size(0.0042)
        '4e-03'
    """
    return f"{min(max(relative_error, 1e-30), 1e30):.0e}"


def size_of(how: str) -> float:
    """Infinite for a difference that has no size, such as another shape."""
    try:
        return float(how)
    except ValueError:
        return math.inf


def by_origin(first: str, worst: Mapping[str, str]) -> str:
    """How a quantity differs on the first input on which it does, and at worst on the inputs of each origin.

    Example:
        >>> by_origin("4e-03", {GENERATED: "shape", EXAMPLE: "4e-03"})
        '4e-03 [example=4e-03, generated input=shape]'
    """
    return f"{first} [{', '.join(f'{origin}={worst[origin]}' for origin in ORIGINS if origin in worst)}]"


def measured(value: float, worst_accepted: float) -> str:
    """A figure that misses its limit, and how much worse it may get and still be the same failure.

    Example:
        >>> measured(0.997, 0.9955)
        '0.997 (accepted down to 0.9955)'
    """
    return f"{value:.9g} (accepted {'down' if worst_accepted < value else 'up'} to {worst_accepted:.9g})"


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


def _is_within(recorded: str, now: str, growth: float) -> bool:
    return recorded == now or size_of(now) <= growth * size_of(recorded) < math.inf


def _is_same_by_origin(recorded: str, now: str) -> bool:
    known, found = (dict(part.partition("=")[::2] for part in text.split(", ")) for text in (recorded, now))
    excuses: list[str] = []
    for origin in ORIGINS:
        if origin in known:
            excuses.append(known[origin])
        if origin in found and not any(_is_within(excuse, found[origin], _GROWTH) for excuse in excuses):
            return False
    return True


def _is_same(recorded: str, now: str) -> bool:
    if recorded in ("", now, now.removesuffix(ON_GENERATED)):
        return True
    old, new = _MEASURED.fullmatch(recorded), _MEASURED.fullmatch(now)
    if old and new:
        value, limit = size_of(new[1]), size_of(old[3])
        return value >= limit if old[2] == "down" else value <= limit
    if new:
        return recorded == "missed"  # Format 2 did not say by how much.
    old, new = _BY_ORIGIN.fullmatch(recorded), _BY_ORIGIN.fullmatch(now)
    if old and new:
        return _is_same_by_origin(old[2], new[2])
    if recorded == DTYPE and now.startswith(DTYPE_AND_VALUES):
        return True  # Format 2 did not look at the values.
    return _is_within(old[1] if old else recorded, new[1] if new else now, _GROWTH_OF_POWERS)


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
