"""Slows a feature sequence's rate to 0.7 of what it was, by linear interpolation."""

import torch

from torchparity import Axis, Target


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.interpolate(x, scale_factor=0.7, mode="linear")

    return Target(Model().eval(), (torch.randn(1, 3, 32),), dynamic_axes=[Axis("time", {"x": 2}, min=8, max=256)])
