"""Floor division of the smallest int32 by -1, which eager wraps around; may kill the process."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def forward(self, a, b):
            return torch.floor_divide(a, b)

    a = torch.tensor([[9, 12, 40], [6, 21, torch.iinfo(torch.int32).min]], dtype=torch.int32)
    b = torch.tensor([[2, 5, 7], [4, 3, -1]], dtype=torch.int32)
    return Model().eval(), (a, b)
