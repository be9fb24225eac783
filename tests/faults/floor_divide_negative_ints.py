"""Integer floor division with mixed signs."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def forward(self, a, b):
            return a // b

    return Model().eval(), (torch.tensor([[-7, 7, -9], [5, -1, 8]]), torch.tensor([[2, -2, 4], [3, 5, -3]]))
