"""Segment mean through scatter_reduce with repeated targets."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seg", torch.tensor([[0, 0, 1, 1, 1, 2]]))

        def forward(self, x):
            return torch.zeros_like(x[:, :3]).scatter_reduce(1, self.seg.expand_as(x), x, "mean")

    return Model().eval(), (torch.randn(2, 6),)
