"""Mixture of four experts with top-1 routing, which skips an expert that gets no token. The last one is seldom
chosen."""

import torch


def build():
    torch.manual_seed(2)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = torch.nn.Embedding(64, 8)
            self.router = torch.nn.Linear(8, 4)
            self.experts = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(4))
            with torch.no_grad():
                self.router.bias[3] -= 0.2

        def forward(self, ids):
            x = self.embed(ids)
            choice = self.router(x).argmax(-1)
            out = x
            for number, expert in enumerate(self.experts):
                mine = choice == number
                if mine.any():
                    out = out + mine[:, None] * expert(x)
            return out

    return Model().eval(), (torch.randint(64, (12,)),)
