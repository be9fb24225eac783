"""Catalogues: TOML files that say how to build each model without downloading anything."""

import functools
import tomllib
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from torchparity.common.axes import Mode

FOLDER = Path(__file__).with_name("catalogues")
USUAL_SEQ_LEN = 128


class Entry(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    library: Literal["hf", "timm", "torchvision", "torch", "torchaudio"]
    architecture: str  # a class of transformers, torch.nn or torchaudio, or a timm or torchvision name
    config: dict[str, Any] = {}  # what differs from the library's defaults
    reduced: dict[str, Any] = {}  # further config for --reduced, where the general rule is not enough
    hub: str | None = None  # where a transformers model's real weights are
    seq_len: int = USUAL_SEQ_LEN
    min_seq_len: int = 8
    max_seq_len: int | None = None
    modes: list[Mode] = []  # those of the default sweep
    inputs: list[list[int]] = []  # for the sweep, each input's shape without its batch dimension
    batch_dim: int = 0


@functools.cache
def _table(name: str) -> dict[str, Any]:
    return tomllib.loads((FOLDER / f"{name}.toml").read_text(encoding="utf-8"))


@functools.cache
def unavailable(name: str) -> dict[str, str]:
    """The names that other runners know and that cannot be built here, each with the reason."""
    return {model: group["reason"] for group in _table(name).get("unavailable", []) for model in group["models"]}


@functools.cache
def entries(name: str) -> dict[str, Entry]:
    """A row gets what it leaves out from ``[libraries.NAME]``, and then from ``[defaults]``."""
    table = _table(name)

    def entry(model: str, row: dict[str, Any]) -> Entry:
        usual = table.get("defaults", {}) | table.get("libraries", {}).get(row.get("library"), {})
        config = usual.get("config", {}) | row.get("config", {})
        return Entry(**{"architecture": model} | usual | row | {"config": config})

    return {model: entry(model, row) for model, row in table["models"].items()}
