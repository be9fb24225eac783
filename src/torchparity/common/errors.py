"""Errors meant for the user. Each carries its exit code, and ``main`` catches them once."""

import difflib
import re
from collections.abc import Iterable


class TorchParityError(Exception):
    """The run could not go on; the message says why."""

    exit_code = 1
    run_started = False  # The output folder already holds this run, and no earlier one.


class UsageError(TorchParityError):
    """Bad usage or bad input. ``model`` names the model at fault, where a command has several."""

    exit_code = 2

    def __init__(self, message: str, *, model: str = "") -> None:
        super().__init__(message)
        self.model = model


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
        >>> nearest("aoti", ["aot_ts", "inductor", "aot-inductor"])
        'aot-inductor'
    """
    by_folded = {option.casefold(): option for option in valid}
    typed = name.casefold()
    if completions := [
        option for option in by_folded if len(typed) > 3 and _letters(option).startswith(_letters(typed))
    ]:
        return by_folded[min(completions, key=len)]
    matches = difflib.get_close_matches(typed, by_folded, n=1, cutoff=0.5)
    return by_folded[matches[0]] if matches else None


def _letters(name: str) -> str:
    return re.sub(r"[-_ ]", "", name)


def unknown(kind: str, name: str, valid: Iterable[str], where: str = "", *, listed: str = "") -> UsageError:
    """The error for a name that is not among the valid ones. ``listed`` describes them, where they are many."""
    options = list(dict.fromkeys(map(str, valid)))
    message = f"{where + ': ' if where else ''}unknown {kind} {name!r}."
    if match := nearest(name, options):
        message += f" Did you mean {match!r}?"
    if listed or (not match and 0 < len(options) <= 16):
        message += f" Choose from: {listed or ', '.join(options)}."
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


def message_of(error: BaseException, limit: int = 400) -> str:
    """The first paragraph of an exception's root cause, on one line."""
    paragraph = _CLUTTER.sub("", str(root_cause(error))).strip().split("\n\n")[0]
    text = " ".join(paragraph.split()).encode(errors="backslashreplace").decode()
    return text if len(text) <= limit else text[: limit - 3] + "..."


def describe(error: BaseException, limit: int = 400) -> str:
    """One line for an exception: the type and message of its root cause."""
    cause, text = root_cause(error), message_of(error, limit)
    if isinstance(cause, TorchParityError):
        return text
    kind = "ONNX Runtime" if type(cause).__module__.startswith("onnxruntime.") else type(cause).__name__
    return f"{kind}: {text}" if text else kind
