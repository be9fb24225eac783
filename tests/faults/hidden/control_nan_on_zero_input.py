"""Control: standardises each row with no epsilon and takes its peak, so a constant row is outside its domain."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = torch.nn.Linear(8, 6)

        def forward(self, x):
            standard = (x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True)
            return self.mix(standard).relu().amax(0)

    return Model().eval(), (torch.randn(9, 8),)
