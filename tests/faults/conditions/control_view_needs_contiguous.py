"""Flattens images with view(), so its callers must pass them contiguous."""

import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(48, 3)

    def forward(self, image):
        return self.head(image.view(image.shape[0], -1))


def build():
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(2, 3, 4, 4),)
