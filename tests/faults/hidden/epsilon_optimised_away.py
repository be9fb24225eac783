"""Scales each feature row to unit length, with a small epsilon in the divisor, then projects it."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.project = torch.nn.Linear(8, 4)

        def forward(self, x):
            return self.project(x / (x.norm(dim=-1, keepdim=True) + 1e-8))

    return Model().eval(), (torch.randn(5, 8),)
