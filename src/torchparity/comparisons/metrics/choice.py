"""Which metrics are taken of which output. An output that gets none is still judged, by the safeguards."""

from collections.abc import Mapping, Sequence

from torchparity.calls.quantity import OUTPUT
from torchparity.common.errors import UsageError
from torchparity.comparisons.metrics import requirement
from torchparity.comparisons.metrics.output import Output, applies
from torchparity.comparisons.metrics.pair import Pair
from torchparity.comparisons.metrics.requirement import Requirement

_REPORTED_OUTPUTS = 2
_SCORE_WORDS, _CACHE_WORDS = ("logit", "score", "prob"), ("cache", "past_key")
_OF_SCORES, _OF_ANY = ("agreement", "top5_overlap", "accuracy_change", "perplexity_ratio"), ("cosine", "snr")


def _has(words: Sequence[str], path: str) -> bool:
    return any(word in path for word in words)


def _paths_for(metric: str, pairs: Mapping[str, Pair], are_chosen: bool) -> list[str]:
    paths = [path for path, pair in pairs.items() if applies(metric, pair)]
    if not paths:
        needs = requirement.traits(metric).needs
        raise UsageError(f"{metric} applies to no output here; it needs {needs}")
    scores = [path for path in paths if _has(_SCORE_WORDS, path) and pairs[path].is_float]
    wants_scores = requirement.traits(metric).reads_scores or any(_has(_CACHE_WORDS, path) for path in paths)
    if scores and wants_scores and not are_chosen:
        return scores + [path for path in paths if not pairs[path].is_float]
    return paths


def outputs(pairs: Mapping[str, Pair], asked: Sequence[Requirement], *, are_chosen: bool) -> dict[str, Output]:
    """The one that reports show first comes first. ``are_chosen`` says that the user has named these outputs."""
    required = {each: _paths_for(each.metric, pairs, are_chosen) for each in asked}
    floats = [path for path, pair in pairs.items() if pair.is_float]
    scores = [path for path in floats if _has(_SCORE_WORDS, path)]
    shown = (floats if are_chosen else scores or floats)[:_REPORTED_OUTPUTS]
    found = {}
    for path in dict.fromkeys([*(path for paths in required.values() for path in paths), *shown, *pairs]):
        reported: Sequence[str] = ()
        if path in shown and path in scores:
            reported = ("kl", *_OF_SCORES, *_OF_ANY)
        elif path in shown:
            reported = (*_OF_ANY, "kl", *_OF_SCORES) if path == OUTPUT and pairs[path].positions == 1 else _OF_ANY
        own = [each for each in asked if path in required[each]]
        found[path] = Output(path, pairs[path], own, [metric for metric in reported if applies(metric, pairs[path])])
        found[path].is_by_call = not pairs[path].has_rows and any(pair.has_rows for pair in pairs.values())
    return found
