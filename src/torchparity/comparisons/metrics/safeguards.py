"""The checks that see what a requirement cannot: a wrong scale, a lost column, and one example that is garbage.

Each looks for an error with a structure that rounding does not have, so its limit follows the output's own noise.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import torch

from torchparity.comparisons.conclusion import Conclusion, Finding
from torchparity.comparisons.metrics import requirement, spoiling
from torchparity.comparisons.metrics.errors import Columns, Errors
from torchparity.comparisons.metrics.requirement import Requirement
from torchparity.results import signature

_SCALE, _LENGTH = 0.05, 0.35  # shares by which the whole output, and the length of each vector, may be off
_UNSEEN_SPREAD, _SEEN_SPREAD = 0.5, 0.9  # shares of the spread between examples; a constant answer is off by 1
_COLUMN, _LOST_COLUMN, _COLUMN_OVER_ALL = 0.3, 0.95, 5
_SYSTEMATIC, _MOSTLY = 0.2, 0.6  # shares of the spread, and of the squared error
_ONLY_BIAS = 0.95  # of the squared error. Rounded weights cause a bias too, but never without noise.
_EXAMPLE_FACTOR = 2  # by which one example may be larger or smaller
_BY_CHANCE = 1e-6
_FEWEST_VALUES, _NEGLIGIBLE, _ROUNDING = 8, 0.01, 1e-6
_OUTLIER, _GARBAGE, _LEAST_OUTLIER, _FAR_OUTSIDE = 0.5, 1.0, 0.02, 100  # The first three are shares of the spread.
_MANY_WRONG = 30  # times the lower quartile of the errors
_DECIBELS = 15  # by which the snr of all examples together may miss the limit for their mean
_FEWEST_INTEGERS, _FEWEST_FLIPS = 16, 4  # One label that differs is no outlier.
_UNREQUIRED, _MOST_UNREQUIRED, _WRONG = 0.1, 0.3, 0.5
_GROWTH = 1.25  # of a recorded failure
_WORST_SNR = "If that is acceptable, state a limit that sees it, as in 'worst(snr)>=X'."
_DROP_IT = "If that part does not matter, drop it with Target(postprocess=...)."
_OTHER_WAYS = "State what it must meet with a requirement such as 'snr>=20', or leave it out with --output."


def concluded(path: str, what: str, is_wrong: bool, reason: str, size: float, advice: str | None = None) -> Conclusion:
    """A difference, or else a doubt that keeps the output from passing."""
    differences = {f"{what} of {path}": signature.measured(size, size * _GROWTH)}
    return Conclusion(path, Finding.DIFFERS if is_wrong else Finding.NOT_CHECKED, reason, advice, differences)


def conclusions(path: str, errors: Errors, seen_by: Mapping[Requirement, Collection[str]]) -> Iterator[Conclusion]:
    """``seen_by`` has each requirement of this output, with the ways of spoiling it that make that fail."""
    if not errors.error:
        return
    asked, seen = list(seen_by), {how for ways in seen_by.values() for how in ways}
    if errors.is_float and errors.size and spoiling.RESCALED not in seen:
        yield from _scale(path, errors, asked)
    summaries = [each for each in asked if each.summary]
    if not summaries:
        yield from _outlier(path, errors, asked)
        yield from _uneven(path, errors, asked)
    elif all(each.summary == requirement.WORST and spoiling.RESCALED not in seen_by[each] for each in summaries):
        yield from _rescaled_example(path, errors)
    if errors.garbage_positions and not any(spoiling.RESCALED in seen_by[each] for each in summaries):
        reason = f"at {errors.garbage_positions:,} position(s), {path} is off by as much as its own values and far "
        reason += f"more than elsewhere, first at {errors.first_garbage}. The mean over the positions hides that"
        yield concluded(path, "positions", False, reason, errors.garbage_positions, _WORST_SNR)
    if errors.spread:
        yield from _own_answer(path, errors, _SEEN_SPREAD if spoiling.ANOTHER in seen else _UNSEEN_SPREAD)
    if errors.is_float and errors.size:
        yield from _columns(path, errors)
    if errors.is_float and errors.spread and asked and spoiling.SHIFTED not in seen:
        yield from _systematic(path, errors, asked)
    if not errors.is_float and asked:
        yield from _lost_class(path, errors)
        yield from _integer_columns(path, errors)


def _scale(path: str, errors: Errors, asked: Sequence[Requirement]) -> Iterator[Conclusion]:
    features = errors.columns[errors.feature_dim]
    ours, theirs, apart = (float(each.sum()) for each in (features.square, features.got_square, features.error_square))
    ratio = math.sqrt(theirs / ours)
    noise = math.sqrt(max(apart / ours - (ratio - 1) ** 2, 0) / ratio) if ratio else 0.0  # what no factor explains
    unseen = "which the requirements do not measure"
    if abs(ratio - 1) > _SCALE + min(noise, _LENGTH):
        reason = f"{path} is {ratio:.3g} times as large as in eager, {unseen}"
        yield concluded(path, "scale", True, reason, abs(ratio - 1))
        return
    # A cosine says how far a vector may move sideways. Its length may change by as much.
    sideways = [math.sqrt(2 * (1 - each.limit)) for each in asked if each.metric == "cosine"]
    across = math.sqrt(max(apart / ours - errors.length_error**2, 0))
    if errors.length_error > max(min([_LENGTH, *sideways]), _SCALE, 2 * across):
        reason = f"the lengths of the vectors in {path} are off by {errors.length_error:.0%}, {unseen}"
        yield concluded(path, "scale", True, reason, errors.length_error)


def _rescaled_example(path: str, errors: Errors) -> Iterator[Conclusion]:
    """A limit for the worst example does not take the place of this, if its metric is blind to scale."""
    if not errors.is_float or errors.elements <= 2:  # So few values may all be near zero.
        return
    factors, values = errors.factors(), errors.by_example()
    is_off = (np.maximum(factors, 1) > _EXAMPLE_FACTOR * np.minimum(factors, 1)) & (values > outlier_limit(errors))
    if is_off.any():
        worst = int((values * is_off).argmax())
        reason = f"on {errors.place_of(worst)}, {path} is {factors[worst]:.2g} times as large as in eager, "
        reason += "which the limit for the worst example does not measure"
        yield concluded(path, "outliers", False, reason, float(np.linalg.norm(values[is_off])), _WORST_SNR)


def _systematic(path: str, errors: Errors, asked: Sequence[Requirement]) -> Iterator[Conclusion]:
    """Rounding moves equal values in different directions. A lost bias or a wrong activation moves them all alike."""
    metrics = {each.metric for each in asked}
    if metrics & {"kl", "perplexity_ratio"}:  # They see all that changes the probabilities.
        return
    are_classes = all(requirement.traits(each).reads_scores and each != "rank_correlation" for each in metrics)
    share = errors.systematic_share(with_shift=not are_classes)  # A shift of all logits changes no class.
    bias = errors.bias_share(with_shift=not are_classes)
    if bias > _ONLY_BIAS and errors.count >= _FEWEST_VALUES:
        share = max(share, bias)
    part = errors.error * math.sqrt(share)
    if share > _MOSTLY and part > max(_SYSTEMATIC * errors.spread, _NEGLIGIBLE * errors.size):
        reason = f"{path} is shifted, clipped or bent by {part / errors.spread:.0%} of what it varies by: "
        reason += "its error follows from eager's value or the column, which the requirements do not measure"
        decibels = 20 * math.log10(errors.size / errors.error)
        advice = f"If that is acceptable, require an snr that sees it; it is now about {decibels:.0f}."
        yield concluded(path, "systematic error", False, reason, part / errors.spread, advice)


def _lost_class(path: str, errors: Errors) -> Iterator[Conclusion]:
    """A rare class can vanish while nearly all values agree."""
    lost = [(count, value) for value, count in errors.classes.items() if not errors.kept_classes[value]]
    count, value = max(lost, default=(0, 0))
    if count >= _FEWEST_VALUES and (errors.error**2) ** count < _BY_CHANCE:
        reason = f"{path} is never {value} where eager's is, which is on {count:,} examples; the agreement of the "
        reason += "other values hides that"
        advice = "If that value does not matter, map it to another with Target(postprocess=...)."
        yield concluded(path, "lost classes", True, reason, sum(each >= _FEWEST_VALUES for each, _ in lost), advice)


def _integer_columns(path: str, errors: Errors) -> Iterator[Conclusion]:
    for dim, sums in errors.columns.items():
        shares = (sums.error_square / sums.elements).where(sums.elements >= _FEWEST_VALUES, 0)
        index = int(shares.argmax())
        if shares[index] > max(_WRONG, _COLUMN_OVER_ALL * _usual(shares[sums.elements > 0])):
            reason = f"{_slice(path, dim, index, errors)} differs from eager's at {float(shares[index]):.0%} of its "
            reason += "values; the agreement of the whole output hides that"
            yield concluded(path, "a column", True, reason, float(shares[shares > _WRONG].sum()), _DROP_IT)
            return


def _usual(values: torch.Tensor) -> float:
    return float(values.quantile(0.75, interpolation="lower")) if len(values) else math.inf


def _usual_share(sums: Columns) -> float:
    """The error of the columns as a share of their spread. A few wrong columns must not raise their own limit."""
    varies = sums.variation > _ROUNDING * sums.square
    together = float((sums.error_square.sum() / sums.variation.sum()).nan_to_num(0, 1e30))
    return math.sqrt(min(together, _usual(sums.error_square[varies] / sums.variation[varies])))


def _own_answer(path: str, errors: Errors, limit: float) -> Iterator[Conclusion]:
    share = errors.error / errors.spread
    if share > limit:
        reason = f"{path} is off by {share:.2g} times as much as it varies between examples"
        reason += ", so it is hardly closer to eager's answer than another example's answer is"
        advice = "Give data on which the output varies more, or leave it out with --output."
        is_wrong = errors.error > _NEGLIGIBLE * errors.size
        yield concluded(path, "error", is_wrong, reason, share, None if is_wrong else advice)


def _columns(path: str, errors: Errors) -> Iterator[Conclusion]:
    """Each index along each dimension at its own scale, since small scores may lie beside large boxes."""
    for dim, sums in sorted(errors.columns.items(), key=lambda item: item[0] != errors.feature_dim):
        count = sums.elements.clamp(min=1)
        error, size, spread = ((each / count).sqrt() for each in (sums.error_square, sums.square, sums.variation))
        stands_out = error > _COLUMN_OVER_ALL * _usual(error[sums.elements > 0])
        allowed = torch.where(stands_out, _COLUMN / 2, _COLUMN).clamp(min=_COLUMN_OVER_ALL * _usual_share(sums))
        is_off = (error > allowed * spread) & (error > 2 * _NEGLIGIBLE * size) | (error > _LOST_COLUMN * size)
        # A column that is rarely other than zero, or holds only rounding noise, has no scale of its own.
        has_scale = (sums.magnitude**2 >= _FEWEST_VALUES * sums.square) & (size > _ROUNDING * size.max())
        is_large = (error > _COLUMN * errors.size) & (sums.elements >= _FEWEST_VALUES)
        is_off &= has_scale | (stands_out & is_large)
        if errors.are_probabilities:
            is_off &= error > _NEGLIGIBLE * errors.largest_value
        if not is_off.any():
            continue
        shares = (error / size.clamp(min=_ROUNDING * errors.size)).where(is_off, 0)
        index = int(shares.argmax())
        is_zero = not sums.got_square[index]
        how = "is all zeros" if is_zero else f"is off by {float(error[index]):.2g}"
        reason = f"{_slice(path, dim, index, errors)} {how}, where eager's values are about {float(size[index]):.2g}"
        reason += f" and vary by {float(spread[index]):.2g}; the metrics of the whole output hide that"
        is_wrong = is_zero or bool(stands_out[index] or shares[index] > _LOST_COLUMN > error.max() / size.max())
        yield concluded(path, "a column", is_wrong, reason, float(torch.linalg.vector_norm(shares)), _DROP_IT)
        return


def _slice(path: str, dim: int, index: int, errors: Errors) -> str:
    return f"column {index} of {path}" if dim == errors.feature_dim else f"index {index} in dimension {dim} of {path}"


def outlier_limit(errors: Errors) -> float:
    """The error beyond which an example is far outside the spread of the others, and is off by enough to matter."""
    if not errors.is_float and errors.elements < _FEWEST_INTEGERS:
        return math.inf
    low, high = np.quantile(errors.by_example(), [0.25, 0.75], method="lower")
    fence = high * np.clip((high / low) ** 1.5 if low else math.inf, 3, 10)
    scale = errors.spread or errors.size
    matters = _OUTLIER * scale
    if errors.is_float and not errors.are_probabilities:  # Near 0 and 1, a probability hides the usual error.
        matters = np.clip(_FAR_OUTSIDE * high, _LEAST_OUTLIER * scale, matters)
    if not errors.is_float:  # Where few labels are set, one that flips is large against the spread.
        matters = max(matters, math.sqrt((_FEWEST_FLIPS - 0.5) / errors.elements))
    if_many_are_wrong = max(_MANY_WRONG * low, _OUTLIER * scale) if errors.is_float else math.inf
    return float(min(max(fence, matters), if_many_are_wrong))


def _outlier(path: str, errors: Errors, asked: Sequence[Requirement]) -> Iterator[Conclusion]:
    values = errors.by_example()
    count, worst = int((values > outlier_limit(errors)).sum()), int(values.argmax())
    if count:
        reason = f"on {errors.place_of(worst)}, {path} is off by {values[worst]:.2g}, where the usual error is "
        reason += f"{np.median(values):.2g} and its values are about {errors.size:.2g}. The mean hides "
        reason += f"{count} of {errors.count:,} examples that are far outside the spread of the others"
        metric = asked[0] if asked else Requirement("snr", True, 0)
        advice = f"If that is acceptable, state a limit, as in 'worst({metric.metric}){'><'[not metric.at_least]}=X'."
        is_wrong = bool(values[worst] > _GARBAGE * (errors.spread or errors.size))
        total = float(np.linalg.norm(values[values > outlier_limit(errors)]))
        yield concluded(path, "outliers", is_wrong, reason, total, advice)


def _uneven(path: str, errors: Errors, asked: Sequence[Requirement]) -> Iterator[Conclusion]:
    """In a mean of decibels, the examples that are nearly exact make up for any number of bad ones."""
    together = 20 * math.log10(errors.size / errors.error) if errors.size else -math.inf
    for each in asked:
        if each.metric == "snr" and together < each.limit - _DECIBELS:
            reason = f"the snr of {path} over all examples together is {together:.3g}, so many are far from {each}"
            advice = "If that is acceptable, state a limit for them, as in 'p5(snr)>=X'."
            yield concluded(path, "uneven errors", False, reason, errors.error, advice)


def is_close(errors: Errors) -> bool:
    return errors.error <= _UNREQUIRED * (errors.spread or errors.size)


def unrequired(path: str, errors: Errors, usual_share: float) -> Iterator[Conclusion]:
    """An output that no requirement applies to has to be about as close as the others, which are off by that share."""
    if not errors.error:
        return
    if not errors.is_float:
        reason = f"{path} holds integers, and {errors.error**2:.2%} of them differ from eager's"
        advice = "If some may differ, add a requirement such as 'agreement>=0.99', or leave it out with --output."
        yield concluded(path, "integers", True, reason, errors.error**2, advice)
        return
    share = errors.error / (errors.spread or errors.size or errors.error)
    if share > min(max(_UNREQUIRED, 3 * usual_share), _MOST_UNREQUIRED):
        reason = f"no requirement applies to {path}, and it is off by {share:.0%} of what it varies by"
        is_wrong = share > _WRONG and errors.error > _NEGLIGIBLE * errors.size
        yield concluded(path, "error", is_wrong, reason, share, _OTHER_WAYS)
