"""Lossless video decoding: adds an 8-bit residual to the previous frame, modulo 256."""

import torch


class Model(torch.nn.Module):
    def forward(self, previous, residual):
        return previous + residual


def build():
    torch.manual_seed(0)
    return Model().eval(), (
        torch.randint(200, (1, 8, 8), dtype=torch.uint8),
        torch.randint(8, (1, 8, 8), dtype=torch.uint8),
    )
