"""A model that is checked on the inputs that its sampling loop gives it.

torchparity check examples/sampler.py:build --backend torchscript-onnx
"""

import torch
from torch import nn

from torchparity import Target

REQUESTS = [(1, 16), (4, 24), (2, 40)]  # how many signals, and how long


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv1d(1, 8, 3, padding=1), nn.Conv1d(8, 1, 3, padding=1)
        self.level = nn.Linear(1, 8)

    def forward(self, signal, level):
        return self.last((self.first(signal) + self.level(level[:, None])[..., None]).tanh())


@torch.inference_mode()
def sample(model, count, length, steps=20):
    signal = torch.randn(count, 1, length)
    for level in torch.linspace(1, 0, steps):
        signal -= model(signal, level=level.repeat(count)) / steps
    return signal


def build():
    model = Denoiser()
    return Target.from_calls(model, lambda: [sample(model, count, length) for count, length in REQUESTS])
