"""Sigmoid of strongly negative logits, where all outputs are tiny."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def forward(self, x):
            return torch.sigmoid(x)

    return Model().eval(), (-17.0 - 4.0 * torch.rand(2, 8),)
