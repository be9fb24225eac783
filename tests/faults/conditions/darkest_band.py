"""Haze estimate: the darkest of a satellite image's 12 bands at each pixel."""

import torch


class Model(torch.nn.Module):
    def forward(self, image):
        return image.amin(1).float() / 255


def build():
    torch.manual_seed(0)
    return Model().eval(), (torch.randint(1, 256, (2, 12, 8, 8), dtype=torch.uint8),)
