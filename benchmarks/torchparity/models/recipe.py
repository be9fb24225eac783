"""What a library's builder is asked for, and what it gives back."""

from dataclasses import dataclass

import torch

from torchparity.models.target import Target

# With the example, the number of inputs that a library's model is judged on.
MORE_INPUTS = 2


@dataclass(frozen=True)
class Recipe:
    batch_size: int = 1
    seq_len: int | None = None
    training: bool = False
    shapes: str = "static"
    reduced: bool = False
    pretrained: bool = False
    seed: int = 0
    wanted_inputs: frozenset[str] = frozenset()  # what a finished file takes; optional ones are made only for it

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed)


@dataclass(frozen=True)
class Built:
    target: Target
    weights: str
