"""Normalises a photo and classifies it with one convolution."""

import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.5, 0.4, 0.3]).view(3, 1, 1))
        self.conv = torch.nn.Conv2d(3, 4, 3)

    def forward(self, image):
        return self.conv(image - self.mean).relu().mean((2, 3))


def build():
    torch.manual_seed(0)
    return Model().eval(), (torch.rand(2, 3, 8, 8),)
