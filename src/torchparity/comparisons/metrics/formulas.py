"""How close one output is to eager's, for each example of a batch."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchparity.comparisons.metrics.pair import Pair
from torchparity.comparisons.metrics.requirement import RECALL, TOP_K

_MOST_DECIBELS, _LEAST_PROBABILITY = 150.0, 1e-12


def applies(metric: str, pair: Pair) -> bool:
    if not pair.is_float:
        return metric == "agreement"
    if metric in ("cosine", "snr"):
        return True
    if metric == "rank_correlation":
        return pair.positions == 1
    top = TOP_K.fullmatch(metric)
    if pair.width <= (int(top[1]) if top else 1):
        return False
    if RECALL.fullmatch(metric):
        return pair.positions == 1
    if metric == "accuracy_change":
        return pair.labels is not None and pair.positions == 1
    return metric != "perplexity_ratio" or pair.next_tokens is not None


def values(metric: str, pair: Pair) -> Tensor:
    """That of the perplexity ratio is its logarithm."""
    top = TOP_K.fullmatch(metric)
    return _overlap(pair, int(top[1])) if top else _FORMULAS[metric](pair)


def _mean(values: Tensor, real: Tensor) -> Tensor:
    return values.double().where(real, 0).sum(1) / real.sum(1).clamp(min=1)


def _scores(pair: Pair) -> tuple[Tensor, Tensor]:
    """Where each position of a sequence is a class, as the start of an answer is, padding is no candidate."""
    ours, theirs = pair.eager, pair.got
    if pair.real.shape[pair.feature_dim] > 1:
        ours, theirs = (side.masked_fill(~pair.real, -math.inf) for side in (ours, theirs))
    return pair.by_position(ours), pair.by_position(theirs)


def _logarithms(pair: Pair) -> tuple[Tensor, Tensor]:
    sums = pair.by_position(pair.values[0]).sum(-1)[pair.real_positions]
    sum_to_one = pair.are_probabilities and bool(((sums - 1).abs() < 1e-2).all())
    sides = (side.double() for side in _scores(pair))
    ours, theirs = (side.clamp(min=_LEAST_PROBABILITY).log() if sum_to_one else side for side in sides)
    return ours.log_softmax(-1), theirs.log_softmax(-1)


def _cosine(pair: Pair) -> Tensor:
    """At each position, from the distance between the two, which keeps it exact near 1."""
    ours, theirs = (pair.by_position(side) if pair.width > 1 else side.flatten(1)[:, None] for side in pair.values)
    first, second, distance = (each.norm(dim=-1).double() for each in (ours, theirs, ours - theirs))
    cosine = 1 - (distance**2 - (first - second) ** 2) / (2 * first * second)
    has_direction = first + second > 0
    return _mean(cosine.nan_to_num(0, 0, 0).clamp(-1, 1), has_direction).where(has_direction.any(1), 1.0)


def _snr(pair: Pair) -> Tensor:
    decibels = 20 * (pair.sizes / pair.errors).log10()
    return decibels.nan_to_num(_MOST_DECIBELS).clamp(-_MOST_DECIBELS, _MOST_DECIBELS)


def _agreement(pair: Pair) -> Tensor:
    if not pair.is_float:
        return 1 - pair.mean(pair.squared_errors)
    ours, theirs = _scores(pair)
    return _mean(ours.gather(-1, theirs.argmax(-1, keepdim=True))[..., 0] == ours.amax(-1), pair.real_positions)


def overlaps(ours: Tensor, theirs: Tensor, k: int) -> Tensor:
    """The share of their k largest that are among ours, or tie with the last of ours."""
    least = ours.topk(k).values[..., -1:]
    return (ours.gather(-1, theirs.topk(k).indices) >= least).double().mean(-1)


def _overlap(pair: Pair, k: int) -> Tensor:
    return _mean(overlaps(*_scores(pair), k), pair.real_positions)


def _kl(pair: Pair) -> Tensor:
    ours, theirs = _logarithms(pair)
    divergences = (ours.exp() * (ours - theirs).nan_to_num(0, 1e4, -1e4)).sum(-1)
    return _mean(divergences.clamp(min=0), pair.real_positions)


def _accuracy_change(pair: Pair) -> Tensor:
    assert pair.labels is not None
    ours, theirs = ((side[:, 0].argmax(-1) == pair.labels).double() for side in _scores(pair))
    return theirs - ours


def _log_perplexity_ratio(pair: Pair) -> Tensor:
    assert pair.next_tokens is not None
    tokens = pair.next_tokens.clamp(min=0)[..., None]
    ours, theirs = (side.gather(-1, tokens)[..., 0] for side in _logarithms(pair))
    return _mean(ours - theirs, pair.real_positions & (pair.next_tokens >= 0))


def standard_ranks(scores: Tensor) -> Tensor:
    """Along the last dimension, with a mean of 0 and a variance of 1. Equal scores share a rank, and NaN gets 0."""
    from scipy.stats import rankdata

    ranks = torch.from_numpy(rankdata(scores.numpy(), axis=-1, nan_policy="omit")).double()
    centred = ranks - ranks.nanmean(-1, keepdim=True)
    return (centred / centred.square().nanmean(-1, keepdim=True).sqrt()).nan_to_num(0)


def _rank_correlation(pair: Pair) -> Tensor:
    """Spearman's, among the scores of each example."""
    ours, theirs = (standard_ranks(side.where(pair.counts, math.nan).flatten(1)) for side in pair.values)
    correlations = pair.mean(ours * theirs)
    return correlations.where((ours != theirs).any(1), 1.0)


_FORMULAS: dict[str, Callable[[Pair], Tensor]] = {
    "agreement": _agreement,
    "kl": _kl,
    "cosine": _cosine,
    "snr": _snr,
    "accuracy_change": _accuracy_change,
    "perplexity_ratio": _log_perplexity_ratio,
    "rank_correlation": _rank_correlation,
}
