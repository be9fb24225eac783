"""The metrics of a lossy model by name, and what ``--require`` asks of them. This module does not import torch."""

import math
import re
from dataclasses import dataclass

from torchparity.common.errors import UsageError, unknown

METRICS = ("agreement", "top5_overlap", "kl", "cosine", "snr", "accuracy_change", "perplexity_ratio")
TOP_K = re.compile(r"top([1-9]\d{0,3})_overlap")
LOWER_IS_BETTER = ("kl", "perplexity_ratio")
_ALIASES = {"top1": "agreement", "cosine_similarity": "cosine", "sqnr": "snr", "kl_divergence": "kl"}
_RANGES = {"agreement": (0, 1), "cosine": (-1, 1), "accuracy_change": (-1, 1), "snr": (-math.inf, math.inf)}


@dataclass(frozen=True)
class Requirement:
    metric: str
    at_least: bool
    limit: float

    def __str__(self) -> str:
        return f"{self.metric}{'>=' if self.at_least else '<='}{self.limit:g}"

    def decide(self, low: float, high: float) -> bool | None:
        """Whether a mean in this interval meets it. None where that is open."""
        ends = {end >= self.limit if self.at_least else end <= self.limit for end in (low, high)}
        return ends.pop() if len(ends) == 1 else None


def parse(text: str) -> Requirement:
    """A requirement as a user writes it.

    Example:
        >>> print(parse(" Agreement >= 99% "))
        agreement>=0.99
    """
    match = re.fullmatch(r"\s*([\w-]+)\s*([<>])=?\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(%?)\s*", text.lower())
    if not match:
        raise UsageError(f"--require takes METRIC>=X or METRIC<=X, in quotes, such as 'cosine>=0.98', not {text!r}")
    name, limit = match[1].replace("-", "_"), float(match[3]) / (100 if match[4] else 1)
    name = _ALIASES.get(name, name) + "_overlap" * bool(re.fullmatch(r"top(?!1$)\d+", name))
    if name not in METRICS and not TOP_K.fullmatch(name):
        raise unknown("metric", name, METRICS, listed=", ".join(METRICS))
    low, high = (0, 1) if TOP_K.fullmatch(name) else _RANGES.get(name, (0, math.inf))
    requirement = Requirement(name, match[2] == ">", limit)
    if (outcome := requirement.decide(low, high)) is not None:
        raise UsageError(f"{requirement} could never {'fail' if outcome else 'pass'}: {name} lies from {low} to {high}")
    return requirement
