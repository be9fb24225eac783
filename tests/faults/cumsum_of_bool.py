"""Position ids from a running count of a boolean mask."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def forward(self, x):
            return (x > 0).cumsum(1)

    return Model().eval(), (torch.randn(2, 6),)
