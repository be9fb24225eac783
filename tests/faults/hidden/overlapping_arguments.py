"""Fades one window of a signal in place, then mixes it with another window."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def forward(self, current, other):
            current.mul_(0.5)
            return torch.tanh(current + other)

    return Model().eval(), (torch.randn(16), torch.randn(16))
