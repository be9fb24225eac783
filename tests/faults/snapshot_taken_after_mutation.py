"""Saving one input into another before changing it; the saved copy is not returned."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def forward(self, saved, state):
            saved[0:, :] = state[0:, :]
            state.mul_(3)
            return state + 1

    return Model().eval(), (torch.zeros(2, 8), torch.randn(2, 8))
