"""Returns raw logits and a copy divided by the sampling temperature, which is 1."""

import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(8, 10, bias=False)
        self.temperature = 1.0

    def forward(self, hidden):
        logits = self.head(hidden)
        return logits, logits / self.temperature


def build():
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(3, 8),)
