"""Averages each sequence up to its length, which never exceeds the tensor's own."""

import torch


class Model(torch.nn.Module):
    def forward(self, x, lengths):
        keep = torch.arange(x.shape[1]) < lengths[:, None]
        return (x * keep[..., None]).sum(1) / lengths[:, None].clamp(min=1)


def build():
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(3, 8, 4), torch.tensor([8, 5, 2]))
