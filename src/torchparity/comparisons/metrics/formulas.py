"""How close one output is to eager's, for each example of a batch."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torchparity.comparisons.metrics.requirement import TOP_K

OF_SCORES = ("agreement", "kl", "accuracy_change", "perplexity_ratio")  # They read the last dimension as classes.
_MOST_DECIBELS, _LEAST_PROBABILITY = 150.0, 1e-12


def bounds(metric: str) -> tuple[float, float]:
    """Of an example's value. That of the perplexity ratio is its logarithm."""
    known = {"agreement": (0.0, 1.0), "kl": (0.0, math.inf), "cosine": (-1.0, 1.0), "accuracy_change": (-1.0, 1.0)}
    return (0.0, 1.0) if TOP_K.fullmatch(metric) else known.get(metric, (-math.inf, math.inf))


def is_counted(metric: str) -> bool:
    return metric in ("agreement", "accuracy_change") or bool(TOP_K.fullmatch(metric))


@dataclass
class Pair:
    """Both sides as ``[example, position, feature]``. Most outputs have one position."""

    eager: Tensor
    got: Tensor
    real: Tensor  # for each example and position, whether it is no padding
    labels: Tensor | None = None  # for each example
    next_tokens: Tensor | None = None  # for each position, or -1

    def _mean(self, values: Tensor, real: Tensor | None = None) -> Tensor:
        real = self.real if real is None else real
        return values.double().where(real, 0).sum(1) / real.sum(1)

    @cached_property
    def _finite(self) -> tuple[Tensor, Tensor]:
        """Masked scores, which are infinite or nearly so, say nothing of the others."""
        sides = self.eager.float(), self.got.float()
        if self.eager.abs().max() < 1e30 and self.real.all():
            return sides
        usable = (self.eager.abs() < 1e30) & self.real[..., None]
        return sides[0].where(usable, 0), sides[1].where(usable, 0)

    @cached_property
    def _logarithms(self) -> tuple[Tensor, Tensor]:
        are_probabilities = bool((self.eager >= 0).all()) and bool(
            ((self.eager.float().sum(-1) - 1).abs() < 1e-2).all()
        )
        sides = (side.double() for side in (self.eager, self.got))
        ours, theirs = (side.clamp(min=_LEAST_PROBABILITY).log() if are_probabilities else side for side in sides)
        return ours.log_softmax(-1), theirs.log_softmax(-1)

    def values(self, metric: str) -> Tensor | None:
        """One for each example, or None where the metric does not apply."""
        if not self.eager.is_floating_point():
            return self._mean((self.eager == self.got).double().mean(-1)) if metric == "agreement" else None
        if metric in ("cosine", "snr"):
            return self._cosine() if metric == "cosine" else self._snr()
        if self.eager.shape[-1] < 2:
            return None
        if match := TOP_K.fullmatch(metric):
            return self._overlap(int(match[1]))
        return {"agreement": self._agreement, "kl": self._kl, "accuracy_change": self._accuracy_change}.get(
            metric, self._log_perplexity_ratio
        )()

    def relative_errors(self) -> Tensor:
        """For each example, the norm of the error as a share of the norm of eager's output."""
        return 10 ** (-self._snr() / 20)

    def _cosine(self) -> Tensor:
        """At each position, from the distance between the two, which keeps it exact near 1."""
        ours, theirs = self._finite if self.eager.shape[-1] > 1 else (side.mT for side in self._finite)
        first, second, distance = (each.norm(dim=-1).double() for each in (ours, theirs, ours - theirs))
        cosine = 1 - (distance**2 - (first - second) ** 2) / (2 * first * second)
        cosine = torch.where(distance == 0, 1.0, cosine.nan_to_num(0, 0, 0).clamp(-1, 1))
        return self._mean(cosine) if self.eager.shape[-1] > 1 else cosine[:, 0]

    def _snr(self) -> Tensor:
        ours, theirs = (side.flatten(1) for side in self._finite)
        signal, noise = (torch.linalg.vector_norm(each, dim=1, dtype=torch.float64) for each in (ours, ours - theirs))
        decibels: Tensor = 20 * (signal / noise).log10()
        return decibels.nan_to_num(_MOST_DECIBELS).clamp(-_MOST_DECIBELS, _MOST_DECIBELS)

    def _agreement(self) -> Tensor:
        return self._mean(self.eager.gather(-1, self.got.argmax(-1, keepdim=True))[..., 0] == self.eager.amax(-1))

    def _overlap(self, k: int) -> Tensor | None:
        if k >= self.eager.shape[-1]:
            return None
        least = self.eager.topk(k).values[..., -1:]
        return self._mean((self.eager.gather(-1, self.got.topk(k).indices) >= least).double().mean(-1))

    def _kl(self) -> Tensor:
        ours, theirs = self._logarithms
        return self._mean((ours.exp() * (ours - theirs).nan_to_num(0, 1e4, -1e4)).sum(-1).clamp(min=0))

    def _accuracy_change(self) -> Tensor | None:
        if self.labels is None or self.eager.shape[1] > 1:
            return None
        ours, theirs = ((side[:, 0].argmax(-1) == self.labels).double() for side in (self.eager, self.got))
        return theirs - ours

    def _log_perplexity_ratio(self) -> Tensor | None:
        if self.next_tokens is None:
            return None
        ours, theirs = (side.gather(-1, self.next_tokens.clamp(min=0)[..., None])[..., 0] for side in self._logarithms)
        return self._mean(ours - theirs, self.real & (self.next_tokens >= 0)).nan_to_num(0)
