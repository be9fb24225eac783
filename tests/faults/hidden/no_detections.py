"""Detector's mask head: keeps the regions that score above a threshold, and runs a convolution and group norm
on them."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.head = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.GroupNorm(2, 4))

        def forward(self, regions, logits):
            scores = logits.sigmoid()
            keep = scores > 0.6
            return self.head(regions[keep]), scores[keep]

    return Model().eval(), (torch.randn(24, 3, 4, 4), torch.randn(24))
