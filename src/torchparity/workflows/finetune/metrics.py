"""Scores, from sums that can be added up over batches and processes."""

import torch
from torch import Tensor

IGNORED = -100  # the label of what only fills a batch up


def count(guesses: Tensor, truth: Tensor, classes: int) -> Tensor:
    """For each class, how often it was guessed rightly, guessed, and true."""
    guesses, truth = guesses[truth != IGNORED], truth[truth != IGNORED]
    return torch.stack([torch.bincount(row, minlength=classes) for row in (truth[guesses == truth], guesses, truth)])


def of_classes(counts: Tensor, *, with_f1: bool) -> dict[str, float]:
    """F1 is that of the second class where there are two, as for MRPC, and else the mean over classes.

    Example:
        >>> of_classes(count(torch.tensor([1, 1, 1, 0]), torch.tensor([1, 0, 0, 0]), 2), with_f1=True)
        {'accuracy': 0.5, 'f1': 0.5}
    """
    right, guessed, true = counts.cpu().double()
    scores = {"accuracy": float(right.sum() / true.sum())}
    if with_f1:
        each = 2 * right / (guessed + true).clamp(min=1)
        scores["f1"] = float(each[1] if len(each) == 2 else each[guessed + true > 0].mean())
    return scores
