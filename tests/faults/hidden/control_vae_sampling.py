"""Control: a variational encoder that returns its mean, its log variance and a random sample from them."""

import torch


def build():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encode = torch.nn.Linear(8, 8)

        def forward(self, x):
            mean, log_variance = self.encode(x).chunk(2, dim=-1)
            return mean, log_variance, mean + torch.randn_like(mean) * (0.5 * log_variance).exp()

    return Model().eval(), (torch.randn(5, 8),)
