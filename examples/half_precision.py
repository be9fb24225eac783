"""An RMS norm on activations near 400. Their squares do not fit into float16, which a CPU does not show.

torchparity check examples/half_precision.py:build --backend dynamo-onnx --dtype float16
"""

import torch
from torch import nn


class RmsNorm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-4)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.widen, self.norm, self.head = nn.Linear(16, 32), RmsNorm(), nn.Linear(32, 4)

    def forward(self, x):
        return self.head(self.norm(250 * self.widen(x)))


def build():
    return Block(), (torch.randn(4, 16),)
