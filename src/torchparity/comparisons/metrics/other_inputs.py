"""Real inputs beside the data: other sizes, the target's further inputs, hard prompts, and calls in a row.

They are too few for a mean, and any one example may miss a requirement. So they are held against the data's examples.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from torchparity.calls.trial import Trial
from torchparity.comparisons import mismatches
from torchparity.comparisons.conclusion import Conclusion
from torchparity.comparisons.metrics import safeguards
from torchparity.comparisons.metrics.errors import Errors, worst_errors
from torchparity.comparisons.metrics.pair import Pair

_MANY_LABELS = 16
_KEPT = 4  # calls of each origin
_FEWEST_ROWS = 3
_ALL_ROWS, _ONE_ROW = 4, 10  # times the largest error on the data
_MATTERS, _WITHOUT_DATA = 0.05, 0.3  # shares of the output's spread, and of its size


@dataclass
class _Call:
    trial: Trial
    number: int
    errors: np.ndarray  # by row
    sizes: np.ndarray
    misses: np.ndarray  # whether the row's own value misses a requirement


class OtherInputs:
    """For one output. It keeps the calls with the largest errors."""

    def __init__(self) -> None:
        self._calls: dict[str, list[_Call]] = {}

    def add(self, trial: Trial, number: int, pair: Pair, misses: np.ndarray) -> None:
        # Errors that are fed back add up as independent ones do.
        errors = worst_errors(pair).numpy() / math.sqrt(number)
        calls = self._calls.setdefault(mismatches.origin(trial.proposal), [])
        calls.append(_Call(replace(trial, kept=None), number, errors, pair.sizes.numpy(), misses))
        calls.sort(key=lambda call: -call.errors.max())
        del calls[_KEPT:]

    def conclusions(self, path: str, data: Errors, *, must_be_equal: bool) -> Iterator[Conclusion]:
        for origin, calls in self._calls.items():
            wrong = [call for call in calls if (call.errors.any() if must_be_equal else _is_wrong(call, data))]
            if not wrong:
                continue
            call = wrong[0]
            error, which = float(call.errors.max()), f"in call {call.number}, " if call.number > 1 else ""
            reason = f"on input '{call.trial.name}', {which}{path} is off by {error * math.sqrt(call.number):.2g}"
            reason += f", where its values are about {call.sizes.mean():.2g}"
            if data.count:
                reason += f". On the data it is off by at most {data.by_example().max():.2g}"
            yield replace(safeguards.concluded(path, f"on a {origin}, error", True, reason, error), trial=call.trial)


def _is_wrong(call: _Call, data: Errors) -> bool:
    if not data.count:  # Only this input gives the output, such as a further item of a list.
        return bool((call.errors > _WITHOUT_DATA * call.sizes).any())
    errors, largest = data.comparable(call.errors, call.sizes), data.by_example().max()
    limit = safeguards.outlier_limit(data)
    if limit == math.inf:  # One label may differ by chance, but a large part of a batch may not.
        share = 0.2 if errors.sum() >= _MANY_LABELS else 0.5
        return bool(errors.sum() >= 3 and errors.mean() > max(share, _ALL_ROWS * data.error**2))
    if (errors > max(2 * largest, limit)).any():
        return True
    # An outlier of the data, which a percentile may allow, excuses a row here and there but not most of a call.
    has_distinct_rows = len(errors) >= _FEWEST_ROWS and call.trial.proposal.has_new_values
    if has_distinct_rows and largest > limit and np.median(errors) > 2 * limit:
        return True
    most_miss = len(errors) > 1 and call.misses.mean() > 0.5
    if most_miss and np.median(errors) > 2 * largest and not data.are_probabilities:
        return True
    stands_out = errors > (_ALL_ROWS if np.median(errors) > _ALL_ROWS * largest else _ONE_ROW) * largest
    if data.are_probabilities:
        return bool((stands_out & call.misses & (errors > _MATTERS * data.spread)).any())
    return bool((stands_out & (call.misses | (errors > _MATTERS * (data.spread or data.size)))).any())
