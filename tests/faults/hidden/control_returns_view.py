"""Control: returns a crop of its input, which is a view in eager too, beside features computed from it."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = torch.nn.Linear(4, 3)

        def forward(self, x):
            crop = x[:, 2:6]
            return crop, self.mix(crop)

    return Model().eval(), (torch.randn(5, 8),)
