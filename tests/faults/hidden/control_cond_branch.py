"""Control: a quiet input takes a cheap path and a loud one a full path, chosen through torch.cond so that both
are exported."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cheap = torch.nn.Linear(8, 4)
            self.full = torch.nn.Linear(8, 4)

        def forward(self, x):
            return torch.cond(x.abs().mean() > 0.1, lambda t: self.full(t).tanh(), lambda t: self.cheap(t), (x,))

    return Model().eval(), (torch.randn(3, 8),)
