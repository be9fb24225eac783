"""Shifting the rows of the input down by one, in place, through a cloned slice."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def forward(self, x):
            older = x[:-1].clone()
            x[1:] = older
            return x

    return Model().eval(), (torch.randn(4, 32),)
