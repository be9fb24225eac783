"""Scales its input by a Python float and normalises it, with an epsilon that follows that float."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.rand(8) + 0.5)

        def forward(self, x, gain):
            return torch.nn.functional.layer_norm(x * gain, (8,), self.weight, eps=gain / 4)

    return Model().eval(), (torch.randn(4, 8), 0.5)
