"""Returns a forecast and its small variance side by side in one tensor."""

import torch
import torch.nn.functional as F


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = torch.nn.Linear(6, 1)
        self.spread = torch.nn.Linear(6, 1)

    def forward(self, x):
        return torch.cat([200 + 50 * self.mean(x), F.softplus(self.spread(x) * 3 - 13)], 1)


def build():
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(32, 6),)
