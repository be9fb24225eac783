"""Python branch on the sign of the input's mean; the example has a positive mean."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def forward(self, x):
            if x.mean() > 0:
                return x * 2
            return x - 3

    return Model().eval(), (torch.rand(2, 6) + 0.1,)
