"""Picks the loudest of several calibrated sensors. A sensor that dropped out reads NaN."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.rand(7) + 0.5)

        def forward(self, readings):
            return (readings * self.gain).argmax(-1)

    return Model().eval(), (torch.randn(6, 7),)
