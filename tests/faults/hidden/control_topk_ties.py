"""Control: the largest activations after a ReLU, where many are exactly zero. Any order of equal values is right."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encode = torch.nn.Linear(8, 24)

        def forward(self, x):
            values, indices = self.encode(x).relu().topk(16, dim=-1)
            return values, indices

    return Model().eval(), (torch.randn(4, 8),)
