"""Divides by a running scale, then moves that scale towards the batch's, in place, while training."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(6, 6)
            self.register_buffer("scale", torch.rand(6) + 0.5)

        def forward(self, x):
            h = self.layer(x)
            out = h / (self.scale + 0.1)
            if self.training:
                with torch.no_grad():
                    self.scale.lerp_(h.abs().mean(0), 0.5)
            return out

    return Model().eval(), (torch.randn(8, 6),)
