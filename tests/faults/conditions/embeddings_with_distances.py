"""Returns embeddings, and their distances from each other for logging."""

import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Linear(6, 4)

    def forward(self, x):
        z = self.embed(x)
        return z, (z[:, None] - z[None]).square().sum(-1).sqrt()


def build():
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(5, 6),)
