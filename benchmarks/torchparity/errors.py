"""Errors meant for the user. Each carries its exit code, and ``main`` catches them once."""

import difflib
import re
from collections.abc import Iterable


class TorchParityError(Exception):
    """The run could not go on; the message says why."""

    exit_code = 1


class UsageError(TorchParityError):
    """Bad usage or bad input."""

    exit_code = 2


class Interrupted(TorchParityError):
    """A signal ended the run."""

    def __init__(self, signal_number: int, message: str = "interrupted") -> None:
        super().__init__(message)
        self.signal_number = signal_number
        self.exit_code = 128 + signal_number


def nearest(name: str, valid: Iterable[str]) -> str | None:
    """The valid name that ``name`` most resembles, if any does.

    Example:
        >>> nearest("dynamo_onx", ["dynamo-onnx", "inductor"])
        'dynamo-onnx'
    """
    by_folded = {option.casefold(): option for option in valid}
    typed = name.casefold()

    def likeness(option: str) -> tuple[float, bool]:  # Of two that are as alike, the one that was cut short.
        return difflib.SequenceMatcher(None, option, typed).ratio(), option.startswith(typed)

    matches = difflib.get_close_matches(typed, by_folded, n=10, cutoff=0.5)
    return by_folded[max(matches, key=likeness)] if matches else None


def unknown(kind: str, name: str, valid: Iterable[str], where: str = "") -> UsageError:
    """The error for a name that is not among the valid ones."""
    options = list(dict.fromkeys(map(str, valid)))
    message = f"{where + ': ' if where else ''}unknown {kind} {name!r}."
    if match := nearest(name, options):
        message += f" Did you mean {match!r}?"
    elif 0 < len(options) <= 16:
        message += f" Choose from: {', '.join(options)}."
    return UsageError(message)


# Colour codes, and what ONNX Runtime puts around its messages: a prefix, a temporary file, C++ signatures.
_CLUTTER = re.compile(
    r"\x1b\[[0-9;]*m|\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:"
    r"|/onnxruntime_src/\S+:\d+ [^\n(]*\([^\n]*?\)(?: const)?(?: \[with [^\n]*?\])? "
)


def root_cause(error: BaseException) -> BaseException:
    """The innermost of a chain of ``raise ... from``: exporters wrap the real error in boilerplate."""
    for _ in range(20):
        if error.__cause__ is None:
            break
        error = error.__cause__
    return error


def describe(error: BaseException, limit: int = 400) -> str:
    """One line for an exception: the type and first paragraph of its root cause."""
    cause = root_cause(error)
    paragraph = _CLUTTER.sub("", str(cause)).strip().split("\n\n")[0]
    text = " ".join(paragraph.split())
    if len(text) > limit:
        text = text[: limit - 3] + "..."
    if isinstance(cause, TorchParityError):
        return text
    kind = "ONNX Runtime" if type(cause).__module__.startswith("onnxruntime.") else type(cause).__name__
    return f"{kind}: {text}" if text else kind
