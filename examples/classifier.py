"""Check a model.

torchparity check examples/classifier.py:build
"""

import torch

from torchparity import Axis, Target


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(100, 16)
        self.head = torch.nn.Linear(16, 4)

    def forward(self, tokens):
        return self.head(self.embedding(tokens).tanh().mean(1))


def build():
    """The least that a target needs: the model, and a tuple of example arguments."""
    return Classifier(), (torch.randint(100, (2, 12)),)


def build_dynamic():
    """The same model, for any batch size and for sequences of up to 128 tokens."""
    return Target(
        Classifier(),
        (torch.randint(100, (2, 12)),),
        more_inputs=[(torch.randint(100, (3, 7)),)],
        dynamic_axes=[Axis("batch", {"tokens": 0}), Axis("sequence", {"tokens": 1}, min=2, max=128)],
    )
