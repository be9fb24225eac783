"""The metrics of a lossy model by name, and what ``--require`` asks of them. This module does not import torch."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from torchparity.common.errors import UsageError, unknown


@dataclass(frozen=True)
class Traits:
    bounds: tuple[float, float] = (-math.inf, math.inf)  # of its mean
    perfect: float | None = None  # its value for an output that equals eager's
    needs: str = "an output of floats"
    is_counted: bool = False  # An example's value is a share of its positions.
    reads_scores: bool = False  # It is meant for the scores of classes or candidates.


_CLASSES = "floats, by class"
METRICS = {
    "agreement": Traits((0, 1), 1, _CLASSES, is_counted=True, reads_scores=True),
    "top5_overlap": Traits((0, 1), 1, "floats, for more than k classes", is_counted=True, reads_scores=True),
    "kl": Traits((0, math.inf), 0, _CLASSES, reads_scores=True),
    "cosine": Traits((-1, 1), 1),
    "snr": Traits(),
    "accuracy_change": Traits((-1, 1), 0, "labels that name classes of the model", is_counted=True, reads_scores=True),
    "perplexity_ratio": Traits((0, math.inf), 1, "a language model", reads_scores=True),
    "recall@10": Traits((0, 1), 1, "one vector for each example", is_counted=True),
    "rank_correlation": Traits((-1, 1), 1, "one score or one row of scores for each example", reads_scores=True),
}
TOP_K, RECALL = re.compile(r"top([1-9]\d{0,3})_overlap"), re.compile(r"recall@([1-9]\d{0,2})")
LOWER_IS_BETTER = ("kl", "perplexity_ratio")
WORST = "worst"
_ALIASES = {"top1": "agreement", "cosine_similarity": "cosine", "sqnr": "snr", "kl_divergence": "kl"}
_ALIASES |= {"spearman": "rank_correlation", "recall": "recall@10"}
_FORM = re.compile(r"\s*([^<>]+?)\s*([<>])=?\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(%?)\s*")
_SUMMARY = re.compile(r"(\w[\w.]*)\s*\(\s*(.+?)\s*\)")
_PERCENTILE = re.compile(r"p([1-9]\d?(\.\d+)?|0\.\d*[1-9])")


def is_users(metric: str) -> bool:
    return ":" in metric


def traits(metric: str) -> Traits:
    if is_users(metric):
        return Traits(needs="an output of numbers")
    if TOP_K.fullmatch(metric):
        return METRICS["top5_overlap"]
    return METRICS["recall@10" if RECALL.fullmatch(metric) else metric]


@dataclass(frozen=True)
class Requirement:
    metric: str
    at_least: bool
    limit: float
    summary: str = ""  # of the examples' values: empty for their mean, "worst", or a percentile such as "p5"

    @property
    def subject(self) -> str:
        return f"{self.summary}({self.metric})" if self.summary else self.metric

    def __str__(self) -> str:
        return f"{self.subject}{'>=' if self.at_least else '<='}{self.limit:.12g}"

    @property
    def quantile(self) -> float | None:
        """None for the mean."""
        if self.summary == WORST:
            return 0.0 if self.at_least else 1.0
        return float(self.summary[1:]) / 100 if self.summary else None

    def holds(self, value: float) -> bool:
        return value >= self.limit if self.at_least else value <= self.limit

    def decide(self, low: float, high: float) -> bool | None:
        """Whether a value in this interval meets it. None where that is open."""
        return self.holds(low) if self.holds(low) == self.holds(high) else None


def parse(text: str) -> Requirement:
    """A requirement as a user writes it.

    Example:
        >>> print(parse(" Agreement >= 99% "), parse("p5(cosine)>=.9"), parse("worst(Mine.py:iou)>=0.5"))
        agreement>=0.99 p5(cosine)>=0.9 worst(Mine.py:iou)>=0.5
    """
    match = _FORM.fullmatch(text)
    if not match:
        raise UsageError(f"--require takes METRIC>=X or METRIC<=X, in quotes, such as 'cosine>=0.98', not {text!r}")
    summarised = _SUMMARY.fullmatch(match[1])
    summary, name = (summarised[1].lower(), summarised[2]) if summarised else ("", match[1])
    if summary not in ("", WORST) and not _PERCENTILE.fullmatch(summary):
        raise UsageError(f"in {text!r}, use worst({name}) for the worst example, or a percentile such as p5({name})")
    limit = float(match[3]) / (100 if match[4] else 1)
    requirement = Requirement(name if is_users(name) else _known(name), match[2] == ">", limit, summary)
    low, high = traits(requirement.metric).bounds
    outcome = requirement.decide(low, high)
    if outcome is not None:
        verb = "fail" if outcome else "pass"
        raise UsageError(f"{requirement} could never {verb}: {requirement.metric} lies from {low} to {high}")
    _check_direction(requirement)
    return requirement


def _check_direction(asked: Requirement) -> None:
    """A bound on the wrong side is met by a wrong file."""
    perfect = math.inf if asked.metric == "snr" else traits(asked.metric).perfect
    is_reversed = asked.at_least == (asked.metric in LOWER_IS_BETTER)
    if perfect is not None and is_reversed and not asked.holds(perfect):
        turned = replace(asked, at_least=not asked.at_least)
        raise UsageError(f"{asked} asks for a bad result, and eager itself would miss it. Did you mean {turned}?")
    if asked.quantile is None:
        return
    bounded = 1 - asked.quantile if asked.at_least else asked.quantile
    if bounded < 0.5:
        turned = replace(asked, summary=f"p{100 * (1 - asked.quantile):g}")
        raise UsageError(
            f"{asked} bounds only the best {100 * bounded:g}% of the examples; "
            f"to bound {100 * (1 - bounded):g}% of them, write {turned}"
        )


def users_metrics(texts: Iterable[str]) -> list[str]:
    """The functions that these requirements name. A requirement that is wrong is refused."""
    return [each.metric for each in map(parse, texts) if is_users(each.metric)]


def _known(name: str) -> str:
    name = name.lower().replace("-", "_")
    name = _ALIASES.get(name, name)
    if re.fullmatch(r"top\d+", name):
        name += "_overlap"
    if name in METRICS or TOP_K.fullmatch(name) or RECALL.fullmatch(name):
        return name
    raise unknown("metric", name, METRICS, listed=", ".join([*METRICS, "file.py:function"]))
