"""A ``workaround.py``: what a user adds to their export or compilation, so that a fault of the back end is avoided.

The file may define ``SETTINGS``, which are config keys of the back end, ``DYNAMIC_AXES``, and the functions
``rewrite(model)``, ``example(args, kwargs)`` and ``repair(path)``. None of them reaches the reference.
"""

import pprint
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchparity.common.errors import UsageError, describe
from torchparity.models import names

FORMAT = 1
_PARTS = ("SETTINGS", "DYNAMIC_AXES", "rewrite", "example", "repair")
_ABOUT_THE_VERDICT = ("base", "precision", "tolerance", "workaround")
_WIDTH = 110
_MAIN = """\
if __name__ == "__main__":
    import runpy
    from pathlib import Path

    test = Path(__file__).with_name("workaround_test.py")
    if not test.exists():
        raise SystemExit(f"There is no {test.name} to run. Use this file as follows.\\n\\n{__doc__}")
    runpy.run_path(str(test), run_name="__main__")
"""


@dataclass(frozen=True)
class Workaround:
    """The contents of such a file."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    dynamic_axes: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    rewrite: Callable[..., Any] | None = None  # edits the model in place
    example: Callable[..., Any] | None = None  # gives the arguments to export with
    repair: Callable[[Path], Any] | None = None  # edits the exported ONNX file in place


def load(file: str) -> Workaround:
    if not Path(file).is_file():
        raise UsageError(f"--workaround: there is no file {file}")
    try:
        defined = names.resolve(names.Name(str(Path(file).absolute()), "__dict__"))
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot load the workaround {file}: {describe(error)}") from None
    version = defined.get("FORMAT", FORMAT)
    if not isinstance(version, int) or version > FORMAT:
        raise UsageError(f"{file} has format {version}, but this torchparity reads up to {FORMAT}: upgrade it")
    parts = {name.lower(): defined[name] for name in _PARTS if name in defined}
    if not parts:
        raise UsageError(f"{file} is no workaround: it defines none of {', '.join(_PARTS)}")
    for name, value in parts.items():
        is_table = name.upper() in _PARTS
        if not (isinstance(value, Mapping) if is_table else callable(value)):
            raise UsageError(f"{file}: {name.upper()} must be a dict" if is_table else f"{file}: {name} is no function")
    for key in _ABOUT_THE_VERDICT:
        if key in parts.get("settings", ()):
            raise UsageError(f"{file}: a workaround cannot set {key}")
    return Workaround(**parts)


def merged(own: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """A back end's keys with those of a workaround, whose tables add to the back end's.

    Example:
        >>> merged({"opset": 17, "options": {"a": 1}}, {"opset": 20, "options": {"b": 2}})
        {'opset': 20, 'options': {'a': 1, 'b': 2}}
    """
    found = dict(own)
    for key, value in settings.items():
        are_tables = isinstance(value, Mapping) and isinstance(found.get(key), Mapping)
        found[key] = {**found[key], **value} if are_tables else value
    return found


@dataclass(frozen=True)
class Defined:
    """Among the settings of a ``Change``, something that its code defines."""

    name: str

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Change:
    """A workaround that is yet to be checked, as the source of its file."""

    summary: str  # It begins with a verb, as in "export at opset 23".
    usage: Sequence[str]  # the lines for the user's own script
    settings: Mapping[str, Any] = field(default_factory=dict)
    code: str = ""
    base: str | None = None  # another back end, in place of the one that fails
    is_broad: bool = False  # It turns off far more than the fault needs, so it is tried late.

    def source(self, remarks: Sequence[str] = ()) -> str:
        paragraphs = [textwrap.fill(f"{self.summary[0].upper()}{self.summary[1:]}.", _WIDTH)]
        paragraphs += [textwrap.indent("\n".join(self.usage), "    "), *remarks]
        about = "\n\n".join(paragraphs).replace("\\", "\\\\").replace('"""', '\\"\\"\\"')
        settings = f"SETTINGS = {pprint.pformat(dict(self.settings), width=_WIDTH, sort_dicts=False)}"
        for_the_check = f"# For `torchparity check --workaround`.\nFORMAT = {FORMAT}\n{settings}"
        return "\n\n\n".join(filter(None, [f'"""{about}\n"""', self.code.strip(), for_the_check, _MAIN]))
