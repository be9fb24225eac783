"""Control: correct outputs of size about 1e-8."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = torch.nn.Linear(16, 8)

        def forward(self, x):
            return torch.tanh(self.fc(x)) * 1e-8

    return Model().eval(), (torch.randn(4, 16),)
