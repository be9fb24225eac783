"""A mixture-of-experts router that turns autocast off for its own arithmetic."""

import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = torch.nn.Linear(16, 4, bias=False)

    def forward(self, tokens):
        with torch.autocast("cpu", enabled=False):
            return self.gate(tokens.float()).softmax(-1)


def build():
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(12, 16),)
