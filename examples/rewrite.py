"""A small model, and two rewrites of its RMS norm. One has the epsilon outside the root.

torchparity check examples/rewrite.py:build --candidate examples/rewrite.py:builtin --candidate examples/rewrite.py:mine
torchparity explain examples/rewrite.py:build --candidate examples/rewrite.py:mine
"""

from collections import OrderedDict

import torch
from torch import nn

EPS = 1e-5


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPS)


class MyNorm(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.scale = weight

    def forward(self, x):
        return self.scale * x / (x.square().mean(-1, keepdim=True).sqrt() + EPS)


def build():
    layers = OrderedDict(embed=nn.Linear(8, 32), norm=RMSNorm(32), act=nn.GELU(), head=nn.Linear(32, 4))
    return nn.Sequential(layers), (torch.randn(6, 8),)


def builtin(model):
    norm = nn.RMSNorm(32, EPS)
    norm.weight = model.norm.weight
    model.norm = norm
    return model


def mine(model):
    model.norm = MyNorm(model.norm.weight)
    return model
