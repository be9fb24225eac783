"""Row maximum over rows that hold a NaN."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def forward(self, x):
            return x.amax(dim=1)

    x = torch.randn(3, 7)
    x[0, 2] = x[1, 5] = float("nan")
    return Model().eval(), (x,)
