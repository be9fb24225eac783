"""index_add with repeated target columns."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("idx", torch.tensor([1, 1, 3, 1]))

        def forward(self, x):
            return torch.zeros_like(x).index_add(1, self.idx, x)

    return Model().eval(), (torch.randn(2, 4),)
