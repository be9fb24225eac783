"""Bin lookup with searchsorted."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("edges", torch.linspace(-2, 2, 9))

        def forward(self, x):
            return torch.searchsorted(self.edges, x)

    return Model().eval(), (torch.randn(2, 5),)
