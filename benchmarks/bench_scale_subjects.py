"""The models of ``bench_scale.py``. The variable SIZE says how large each one is."""

import os

import torch

from torchparity import Target

SIZE = int(os.environ.get("SIZE", "1"))


class Outer(torch.nn.Module):
    def forward(self, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        return rows[:, None] * columns


class Joined(torch.nn.Module):
    def forward(self, parts: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat(parts) * 2


def large_output() -> Target:
    """SIZE megabytes of output."""
    return Target(Outer(), (torch.randn(25 * SIZE), torch.randn(10_000)))


def many_inputs() -> Target:
    """SIZE further inputs, each with 4 MB of output."""
    first, *more = [(torch.randn(1000), torch.randn(1000)) for _ in range(SIZE + 1)]
    return Target(Outer(), first, more_inputs=more)


def many_tensors() -> Target:
    """A list of SIZE sorted integer tensors."""
    return Target(Joined(), ([torch.arange(start, start + 8) for start in range(SIZE)],))
