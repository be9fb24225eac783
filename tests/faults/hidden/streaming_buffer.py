"""A causal convolution over a stream: it keeps the end of each chunk in a buffer, for the next call."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = torch.nn.Conv1d(2, 3, 4)
            self.register_buffer("tail", torch.zeros(1, 2, 3))

        def forward(self, chunk):
            joined = torch.cat([self.tail, chunk], dim=2)
            self.tail.copy_(joined[:, :, -3:])
            return self.conv(joined)

    return Model().eval(), (torch.randn(1, 2, 8),)
