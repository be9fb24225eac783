"""A detection head on a picture with nothing in it: pixel boxes beside class scores of about 1e-7."""

import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.boxes = torch.nn.Linear(6, 4)
        self.classes = torch.nn.Linear(6, 20)

    def forward(self, x):
        return torch.cat([self.boxes(x).sigmoid() * 640, (self.classes(x) - 16).sigmoid()], 1)


def build():
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(32, 6),)
