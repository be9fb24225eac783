"""A problem in KernelBench's form, and a Triton kernel for it. Without a GPU, the kernel runs in Triton's interpreter.

torchparity check kernelbench:examples/kernel/problem.py --candidate examples/kernel/solution.py:ModelNew
torchparity check kernelbench:examples/kernel/problem.py --candidate examples/kernel/solution.py:WholeBlocksOnly
"""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.linear = nn.Linear(features, 2 * features)

    def forward(self, x):
        gate, value = self.linear(x).chunk(2, dim=-1)
        return nn.functional.silu(gate) * value


def get_inputs():
    return [torch.rand(16, 32)]


def get_init_inputs():
    return [32]
