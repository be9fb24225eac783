"""Whether a case computes what it did in an earlier run. ``compare`` and ``amp --baseline`` both ask that here."""

import itertools
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from torchparity.results.payloads import AmpData
from torchparity.results.plan import Environment
from torchparity.results.record import OutputSample, Result, Status
from torchparity.results.store import Run

_STORED_DIGITS = 1e-8  # A sample's values are rounded to nine digits.


class Drift(NamedTuple):
    starts: tuple[str, str]  # hashes of the weights and inputs that each run started from
    how: str | None  # None where the values agree
    is_exact: bool  # The values were compared bit for bit, which proves no fault between two environments.

    @property
    def same_start(self) -> bool:
        return self.starts[0] == self.starts[1]


def drift(old: Result, new: Result) -> Drift | None:
    """None if one of the two results has no values to compare."""
    before, after = AmpData.of(old), AmpData.of(new)
    if before.losses and after.losses:
        sides = ("this run", "baseline")
        how = series_mismatch("loss", after.losses, before.losses, sides)
        if not how and before.weights_digest != after.weights_digest:
            hashes = both(after.weights_digest, before.weights_digest, sides)
            how = f"the weights differ after step {len(before.losses)}: hash {hashes}"
        return Drift((before.start_digest, after.start_digest), how, is_exact=True)
    if old.accuracy and new.accuracy and old.accuracy.fingerprint and new.accuracy.fingerprint and old.accuracy.sample:
        how = _movement(old.accuracy.sample, new.accuracy.sample)
        how = how and f"eager's own output changed under the same weights and inputs: {how}"
        return Drift((old.accuracy.fingerprint, new.accuracy.fingerprint), how, is_exact=False)
    return None


def environment_changes(old: Environment | None, new: Environment | None) -> list[str]:
    return old.differences(new) if old and new else ["its environment was not recorded"]


def checked_against(baseline: Run, result: Result, environment: Environment | None) -> Result:
    """A result that has passed, with the status that it has once it must also match the baseline."""
    old = next((old for old in baseline.results if old.case_id == result.case_id), None)
    changes = environment_changes(baseline.environment, environment)
    elsewhere = f"the baseline is from another environment ({'; '.join(changes)})" if changes else ""
    if old is None or (found := drift(old, result)) is None:
        status, detail = Status.INCONCLUSIVE, "the baseline has no values for this case"
    elif not found.how:
        status, detail = Status.PASS, elsewhere and f"{elsewhere}, and still agrees"
    elif elsewhere or not found.same_start:
        status, detail = (
            Status.INCONCLUSIVE,
            f"{elsewhere or 'the baseline started from other weights or data'}: {found.how}",
        )
    else:
        status, detail = Status.FAIL_ACCURACY, found.how
    return result.model_copy(update={"status": status, "detail": detail})


def _bits(value: float | None) -> bytes:
    return b"" if value is None else b"NaN" if math.isnan(value) else struct.pack("d", value)


def both(first: object, second: object, sides: tuple[str, str]) -> str:
    return f"{first!r} ({sides[0]}) against {second!r} ({sides[1]})"


def series_mismatch(what: str, first: Sequence[float], second: Sequence[float], sides: tuple[str, str]) -> str | None:
    """The first step at which two series differ in any bit.

    Example:
        >>> series_mismatch("loss", [2.5, 0.0], [2.5, -0.0], ("a", "b"))
        'the loss differs at step 2: 0.0 (a) against -0.0 (b)'
    """
    for step, (a, b) in enumerate(itertools.zip_longest(first, second), 1):
        if _bits(a) != _bits(b):
            return f"the {what} differs at step {step}: {both(a, b, sides)}"
    return None


def _movement(before: Sequence[OutputSample], after: Sequence[OutputSample]) -> str | None:
    """Outputs pair by name. One that is gone is compared with the one in its place: it may have been renamed."""
    by_name = {sample.name: sample for sample in after}
    for place, old in enumerate(before):
        new = by_name.get(old.name) or (after[place] if place < len(after) else None)
        if new is None:
            return f"{old.name} is gone"
        name = old.name if old.name == new.name else f"{old.name} (in its place now: {new.name})"
        if old.shape != new.shape:
            return f"{name} had shape {tuple(old.shape)}, and has {tuple(new.shape)}"
        bound = old.bound + new.bound
        off = [(a, b) for a, b in zip(old.values, new.values, strict=False) if _apart(a, b, bound)]
        if off:
            a, b = max(off, key=lambda pair: abs(pair[0] - pair[1]))
            count = f"{len(off)} of {len(old.values)} sampled values"
            return f"{name}, {count}; one went from {a:.7g} to {b:.7g}, where rounding explains {bound:.2g}"
    return None


def _apart(a: float, b: float, bound: float) -> bool:
    if bound == math.inf or a == b or (math.isnan(a) and math.isnan(b)):
        return False
    return not math.isclose(a, b, rel_tol=_STORED_DIGITS, abs_tol=max(0.0, bound))
