"""The axes along which cases vary, with one spelling for each value."""

from collections.abc import Iterable
from typing import Literal, get_args

from torchparity.common.errors import unknown

DTypeName = Literal["float32", "float16", "bfloat16", "amp_fp16", "amp_bf16"]
Mode = Literal["inference", "training"]
Scenario = Literal["accuracy", "performance"]
Shapes = Literal["static", "dynamic", "dynamic_batch"]
SearchLevel = Literal["off", "normal", "extreme"]

SEARCH_LEVELS: tuple[str, ...] = get_args(SearchLevel)
DTYPES: tuple[str, ...] = get_args(DTypeName)
MODES: tuple[str, ...] = get_args(Mode)
CANDIDATE = "candidate="  # before `file.py:function`, it makes the name of a back end
SCENARIOS: tuple[str, ...] = get_args(Scenario)
SHAPES: tuple[str, ...] = get_args(Shapes)

COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
MAX_BATCH_SIZE = 2**24

_MODE_ALIASES = {"eval": "inference", "train": "training"}


def choose(kind: str, text: str, valid: Iterable[str], where: str = "") -> str:
    """``text`` as it is spelt in ``valid``, whatever its letter case."""
    options = list(valid)
    for option in options:
        if option.casefold() == text.strip().casefold():
            return option
    raise unknown(kind, text, options, where)


def parse_mode(text: str, where: str = "") -> str:
    """The stored name of a mode.

    Example:
        >>> parse_mode("Eval")
        'inference'
    """
    name = choose("mode", text, [*MODES, *_MODE_ALIASES], where)
    return _MODE_ALIASES.get(name, name)
