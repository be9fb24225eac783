"""Average pooling with an explicit divisor."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.avg_pool2d(x, 2, divisor_override=1)

    return Model().eval(), (torch.randn(2, 3, 6, 6),)
