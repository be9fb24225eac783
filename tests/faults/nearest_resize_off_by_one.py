"""Nearest resize at a ratio where one source index lands on a rounding edge."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.interpolate(x, size=64, mode="nearest")

    return Model().eval(), (torch.randn(2, 3, 26),)
