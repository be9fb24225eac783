"""One decoding step: merges the heads of the cached keys, appends the new key and attends over all. The cache
starts empty."""

import torch

from torchparity import Axis, Target


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.key = torch.nn.Linear(8, 8)

        def forward(self, x, cache):
            keys = torch.cat([cache.flatten(2), self.key(x)], dim=1)
            return (x @ keys.transpose(1, 2)).softmax(-1) @ keys

    args = (torch.randn(2, 1, 8), torch.randn(2, 5, 2, 4))
    return Target(Model().eval(), args, dynamic_axes=[Axis("past", {"cache": 1}, min=0, max=64)])
