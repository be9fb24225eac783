"""Returns its own loss, and the scores of a second head that the loss does not use."""

import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = torch.nn.Linear(6, 8)
        self.main = torch.nn.Linear(8, 3)
        self.probe = torch.nn.Linear(8, 2)

    def forward(self, x):
        h = self.trunk(x).tanh()
        return {"loss": self.main(h).square().mean(), "probe": self.probe(h)}


def build():
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(4, 6),)
