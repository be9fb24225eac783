"""Running sum of int32 values, which eager widens to int64."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def forward(self, x):
            return x.cumsum(1)

    return Model().eval(), (torch.randint(0, 9, (2, 5), dtype=torch.int32),)
