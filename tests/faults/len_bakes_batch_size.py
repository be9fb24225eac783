"""Scaling by len(x) must follow the batch size."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def forward(self, x):
            return x / len(x)

    return Model().eval(), (torch.randn(2, 4),)
