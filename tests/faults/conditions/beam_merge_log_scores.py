"""Merges the log-probabilities of hypotheses that end in a blank and of those that do not."""

import torch


class Model(torch.nn.Module):
    def forward(self, blank, label):
        return torch.logaddexp(blank, label)


def build():
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(2, 8).log_softmax(1), torch.randn(2, 8).log_softmax(1))
