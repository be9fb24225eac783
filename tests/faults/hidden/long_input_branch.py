"""Sinusoidal positions that are squeezed together once the sequence is longer than the 1024 it was trained on."""

import torch

from torchparity import Axis, Target


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = torch.nn.Linear(4, 4)
            self.register_buffer("rates", torch.tensor([0.01, 0.004, 0.002, 0.001]))

        def forward(self, x):
            positions = torch.arange(x.shape[1], dtype=x.dtype)
            if x.shape[1] > 1024:
                positions = positions / 4
            return self.mix(x + torch.sin(positions[:, None] * self.rates))

    return Target(Model().eval(), (torch.randn(2, 16, 4),), dynamic_axes=[Axis("sequence", {"x": 1}, min=2, max=4096)])
