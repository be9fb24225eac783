"""Returns tempered features to train on, and the same features detached as a later target; the temperature is 1."""

import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(6, 4, bias=False)
        self.temperature = 1.0

    def forward(self, x):
        features = self.head(x).tanh()
        return features / self.temperature, features.detach()


def build():
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(4, 6),)
