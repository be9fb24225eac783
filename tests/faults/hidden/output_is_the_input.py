"""Divides logits by a temperature, which is 1 by default. The caller may edit the result in place."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.temperature = 1.0

        def forward(self, logits):
            scaled = logits / self.temperature
            return scaled, scaled.softmax(-1)

    return Model().eval(), (torch.randn(3, 10),)
