"""Control: large terms cancel, so the order of summation changes the float32 result."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def forward(self, x):
            return x.sum(1)

    big = torch.randn(4, 2048) * 1e3
    x = torch.cat([big, -big.flip(1)], 1) + torch.randn(4, 4096) * 1e-2
    return Model().eval(), (x[:, torch.randperm(4096)].contiguous(),)
