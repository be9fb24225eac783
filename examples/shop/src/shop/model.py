import torch
from einops import reduce


class Ranker(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.items = torch.nn.Embedding(1000, 32)
        self.score = torch.nn.Linear(32, 1000)

    def forward(self, basket):
        return self.score(reduce(self.items(basket), "batch item width -> batch width", "mean"))


def build():
    return Ranker(), (torch.randint(1000, (4, 5)),)
