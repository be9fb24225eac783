"""Smallest angle per row; the gradient must reach the selected element."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.ones(3))

        def forward(self, y, x):
            return torch.atan2(y * self.gain, x).amin(dim=1)

    return Model().eval(), (torch.randn(32, 3, requires_grad=True), torch.randn(32, 3, requires_grad=True))
