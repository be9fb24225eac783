"""The model suites, as TOML files beside this module."""

import functools
import json
import tomllib
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

SUITES = ("huggingface", "timm_models", "torchbench")
FOLDER = Path(__file__).with_name("catalogues")
COSTS = FOLDER / "costs.json"


class Entry(BaseModel):
    """How to build one model without downloading anything."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    library: Literal["hf", "timm", "torchvision"]
    architecture: str  # a transformers class, or a timm or torchvision name
    config: dict[str, Any] = {}  # what differs from the library's defaults
    reduced: dict[str, Any] = {}  # further config for --reduced, where the general rule is not enough
    hub: str | None = None  # where a transformers model's real weights are
    seq_len: int = 128
    min_seq_len: int = 8


class Cost(BaseModel):
    """Measured by ``tools/record_costs.py``."""

    seconds: float = 10.0
    parameters: int = 0


@functools.cache
def suite(name: str) -> dict[str, Entry]:
    table = tomllib.loads((FOLDER / f"{name}.toml").read_text(encoding="utf-8"))
    defaults = table.get("defaults", {})
    return {model: Entry(**{"architecture": model} | defaults | row) for model, row in table["models"].items()}


@functools.cache
def _costs() -> dict[str, Any]:
    return dict(json.loads(COSTS.read_text(encoding="utf-8")))


def cost_key(suite_name: str, model: str, reduced: bool = False) -> str:
    return f"{suite_name}/{model}" + ("/reduced" if reduced else "")


def cost(suite_name: str, model: str, reduced: bool = False) -> Cost:
    """What was recorded for a model. Its other size gives the seconds when this one was never run."""
    own, other = (_costs().get(cost_key(suite_name, model, flag), {}) for flag in (reduced, not reduced))
    return Cost(**{key: value for key, value in other.items() if key == "seconds"} | own)
