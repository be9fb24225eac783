"""Control: NaN and -inf are the right answers at some positions."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def forward(self, x):
            return torch.log(x), x.masked_fill(x < 0, float("-inf"))

    x = torch.randn(4, 8)
    x[0, 0] = 0.0
    return Model().eval(), (x,)
