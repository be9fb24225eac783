"""Embeds the minute of the hour in which each event happened, from a count of seconds."""

import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.minute = torch.nn.Embedding(60, 4)

    def forward(self, seconds):
        return self.minute(torch.div(seconds, 60, rounding_mode="floor") % 60)


def build():
    torch.manual_seed(0)
    return Model().eval(), (torch.randint(10_000, (2, 12)),)
