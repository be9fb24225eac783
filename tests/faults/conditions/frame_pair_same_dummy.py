"""Estimates motion between two frames; the example passes one dummy frame for both."""

import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(2, 2, 3)

    def forward(self, before, after):
        return self.conv(torch.cat([before, after], 1))


def build():
    torch.manual_seed(0)
    frame = torch.randn(1, 1, 6, 6)
    return Model().eval(), (frame, frame)
