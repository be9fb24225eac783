"""Cuts audio into overlapping frames, after making sure that it is contiguous."""

import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.filters = torch.nn.Linear(8, 3)

    def forward(self, audio):
        audio = audio.contiguous()
        batch, length = audio.shape
        return self.filters(audio.as_strided((batch, (length - 8) // 4 + 1, 8), (length, 4, 1)))


def build():
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(2, 32),)
