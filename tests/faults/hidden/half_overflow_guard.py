"""Squares float16 activations, and replaces any that overflowed with the largest finite value."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def forward(self, x):
            power = x * x
            return torch.where(torch.isinf(power), 65504.0, power)

    return Model().eval(), (torch.randn(4, 16).half(),)
