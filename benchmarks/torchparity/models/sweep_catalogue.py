"""The sweep's short model names and its default grid, read without importing torch."""

import functools
import tomllib
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from torchparity.axes import Mode
from torchparity.models.catalogue import FOLDER


class SweepEntry(BaseModel):
    """One row of ``catalogues/sweep.toml``."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    library: Literal["hf", "torch", "torchaudio", "torchvision"]
    architecture: str
    config: dict[str, Any] = {}
    modes: list[Mode] = []
    inputs: list[list[int]] = []
    batch_dim: int = 0
    seq_len: int | None = None
    max_seq_len: int | None = None


@functools.cache
def _table() -> dict[str, Any]:
    return tomllib.loads((FOLDER / "sweep.toml").read_text(encoding="utf-8"))


@functools.cache
def models() -> dict[str, SweepEntry]:
    defaults = _table()["defaults"]
    return {name: SweepEntry(**defaults[row["library"]] | row) for name, row in _table()["models"].items()}


def batch_sizes() -> list[int]:
    return list(_table()["batch_sizes"])
