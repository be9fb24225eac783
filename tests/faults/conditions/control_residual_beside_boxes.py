"""Returns pixel boxes and, as a fifth column, how far a round trip through another format moves them: only rounding."""

import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.boxes = torch.nn.Linear(6, 4)

    def forward(self, x):
        boxes = self.boxes(x).sigmoid() * 640
        centre, size = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
        drift = (centre - size / 2 - boxes[:, :2]).sum(1, keepdim=True)
        return torch.cat([boxes, drift], 1)


def build():
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(32, 6),)
