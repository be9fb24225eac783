"""Adds up each link's traffic counters, in bytes."""

import torch


class Model(torch.nn.Module):
    def forward(self, counters):
        return counters.sum(1)


def build():
    torch.manual_seed(0)
    return Model().eval(), (torch.randint(100_000, (3, 8)),)
