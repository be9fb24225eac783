"""Returns all hidden states, the last one as a view of them, and the same states again under another name."""

import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = torch.nn.Linear(6, 4)

    def forward(self, x):
        states = self.mix(x).tanh()
        return states, states[:, -1], states


def build():
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(2, 5, 6),)
