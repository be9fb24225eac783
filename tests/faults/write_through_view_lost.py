"""In-place update of a column view must show in the base tensor."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def forward(self, x):
            out = x * 2
            column = out[:, 1]
            column.add_(5)
            return out

    return Model().eval(), (torch.randn(2, 4),)
