"""The statistical verdict: metrics over real examples, their intervals, and the user's requirements."""

import base64
import heapq
import io
import math
import statistics
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import torch

from torchparity.calls.observe import Observation
from torchparity.calls.quantity import OUTPUT, Kind
from torchparity.calls.trial import Trial
from torchparity.common.errors import UsageError
from torchparity.comparisons.conclusion import Conclusion, Finding, requirement_item
from torchparity.comparisons.metrics import formulas, requirement
from torchparity.comparisons.metrics.formulas import Pair
from torchparity.data import batches, images
from torchparity.measure import intervals
from torchparity.models.decoding import DECODER_IDS, TOKENS
from torchparity.models.examples import Batch, Example
from torchparity.models.loaded import LoadedModel
from torchparity.results import signature
from torchparity.results.record import Metric, Quality, WorstExample

_FEWEST_EXAMPLES, _WORST, _REPORTED_OUTPUTS, _PICTURE_SIDE = 5, 5, 2, 96
_OUTLIER, _LEAST_OUTLIER = 4, 0.01
_Key = tuple[str, str]  # the metric and the output


class Tally:
    """Sees one batch after another, and keeps one number for each example and metric."""

    def __init__(
        self, loaded: LoadedModel, required: Sequence[str], outputs: Sequence[str], lacks: Collection[str]
    ) -> None:
        self._loaded, self._asked, self._lacks = loaded, outputs, lacks
        self._requirements = list(dict.fromkeys(map(requirement.parse, required)))
        self._values: dict[_Key, array[float]] = defaultdict(lambda: array("d"))
        self._steps: dict[_Key, float] = {}
        self._wanted: list[_Key] = []
        self._required: list[_Key] = []
        self._worst: list[tuple[float, int, float, Example]] = []
        self._first_sum: float | None = None
        self._varies = False
        self.count = 0
        self._errors: dict[str, array[float]] = defaultdict(lambda: array("d"))
        self._farthest: dict[str, tuple[float, Trial]] = {}  # by output, among the inputs beside the data

    def may_disagree(self, path: str) -> bool:
        """Whether an integer output is judged by its agreement, and need not be equal."""
        is_judged = not self._asked or path in self._asked
        return not is_judged or any(each.metric == "agreement" for each in self._requirements)

    def _outputs(self, seen: Observation) -> dict[str, torch.Tensor]:
        found = defaultdict(list)
        for name, value in seen.values.items():
            if name.kind == Kind.OUTPUT and isinstance(value, torch.Tensor) and name.path not in self._lacks:
                found[name.path].append(torch.view_as_real(value) if value.is_complex() else value)
        return {path: torch.stack(steps, 1) if self._loaded.generation else steps[0] for path, steps in found.items()}

    def _pair(self, path: str, eager: torch.Tensor, got: torch.Tensor, batch: Batch) -> Pair | None:
        given, count = {name: tensor.cpu() for name, tensor in batch.inputs.tensors().items()}, len(batch.examples)
        rows = next((len(tensor) for tensor in given.values() if tensor.dim()), 1)
        if eager.shape != got.shape or not eager.numel() or (rows > 1 and eager.shape[:1] != (rows,)):
            return None
        eager, got = (side if side.shape[:1] == (rows,) else side[None] for side in (eager, got))
        is_decoders = self._loaded.generation or (DECODER_IDS in given and "encoder" not in path)
        masks = (t for n, t in given.items() if "mask" in n.lower() and t.dim() == 2 and t.shape == eager.shape[:2])
        mask = None if is_decoders else next(masks, None)
        if mask is not None:  # In a mask of floats or named for padding, zeros are the real positions.
            mask = mask == 0 if mask.min() < 0 or any("padding" in name for name in given) else mask != 0
        if eager.dim() == 2 and mask is not None and ("start" in path or "end" in path):  # a score for each position
            eager, got = (side.masked_fill(~mask, -math.inf) for side in (eager, got))
        if eager.dim() == 4:  # channels first
            eager, got = (side.flatten(2).mT for side in (eager, got))
        mask = mask if eager.dim() == 3 or not eager.is_floating_point() else None
        shape = (rows, -1, eager.shape[-1] if eager.dim() > 1 and (mask is None or eager.dim() == 3) else 1)
        eager, got = eager.reshape(shape)[:count], got.reshape(shape)[:count]
        fits = mask is not None and mask.shape[1] == eager.shape[1]
        real = mask[:count] if mask is not None and fits else torch.ones(eager.shape[:2], dtype=torch.bool)
        return Pair(eager, got, real | ~real.any(1, keepdim=True), self._labels(batch), self._next_tokens(given, real))

    def _labels(self, batch: Batch) -> torch.Tensor | None:
        assert self._loaded.data
        labels = [self._loaded.data.class_of(example) for example in batch.examples]
        return None if None in labels else torch.tensor(labels)

    def _next_tokens(self, given: dict[str, torch.Tensor], real: torch.Tensor) -> torch.Tensor | None:
        """Those of a generated sequence, or for a language model those of the text itself."""
        if self._loaded.generation:
            return given[TOKENS][: len(real)]
        ids = given.get(DECODER_IDS, given.get("input_ids"))
        if ids is None or ids.shape[1:] != real.shape[1:] or not getattr(self._loaded.module, "can_generate", bool)():
            return None
        return torch.nn.functional.pad(ids[: len(real), 1:].where(real[:, 1:], -1), (0, 1), value=-1)

    def _choose(self, pairs: dict[str, Pair], paths: Collection[str]) -> None:
        chosen = [path for path in self._asked if path in pairs]
        floats = [path for path in chosen or pairs if pairs[path].eager.is_floating_point()]
        named = [path for path in floats if any(word in path for word in ("logit", "score", "prob"))]
        integers = [path for path in chosen or pairs if path not in floats]

        def outputs_for(metric: str) -> list[str]:
            on_scores = metric not in ("cosine", "snr")
            own = named if named and not chosen and (on_scores or self._has_cache(floats)) else floats
            return [path for path in own + integers if pairs[path].values(metric) is not None]

        for each in self._requirements:
            if not (own := outputs_for(each.metric)):
                needs = {"accuracy_change": "labels", "perplexity_ratio": "a language model"}.get(each.metric)
                raise UsageError(f"{each.metric} applies to no output here; it needs {needs or 'floats, by class'}")
            self._required += [(each.metric, path) for path in own]
        shown = (chosen or named or floats)[:_REPORTED_OUTPUTS]
        scores = [path for path in shown if path in named or (path == OUTPUT and pairs[path].eager.shape[1] == 1)]
        usual = [(m, path) for m in requirement.METRICS for path in (shown if m in ("cosine", "snr") else scores)]
        usual.sort(key=lambda key: key[0] != "kl" if named else key[0] != "cosine")
        fitting = (key for key in usual if pairs[key[1]].values(key[0]) is not None)
        self._wanted = list(dict.fromkeys([*self._required, *fitting]))

    @staticmethod
    def _has_cache(paths: Sequence[str]) -> bool:
        return any("cache" in path or "past_key" in path for path in paths)

    def add(self, batch: Batch, eager: Observation, got: Observation) -> None:
        ours, theirs = self._outputs(eager), self._outputs(got)
        needed = [
            path for path in ours if path in theirs and (not self.count or any(path == p for _, p in self._wanted))
        ]
        pairs = {path: pair for path in needed if (pair := self._pair(path, ours[path], theirs[path], batch))}
        if not self.count and pairs:
            self._choose(pairs, ours)
        for key in (key for key in self._wanted if key[1] in pairs):
            if (found := pairs[key[1]].values(key[0])) is None:
                continue
            values = found.nan_to_num(0).tolist()
            self._values[key].extend(values)
            if formulas.is_counted(key[0]):
                self._steps[key] = max(self._steps.get(key, 0), 1 / float(pairs[key[1]].real.sum(1).float().mean()))
            if key == self._wanted[0]:
                self._keep_worst(key[0], values, batch.examples, pairs[key[1]])
        for path, pair in pairs.items():
            self._errors[path].extend(pair.relative_errors().tolist())
        self.count += len(batch.examples)

    def add_other(self, trial: Trial, got: Observation) -> None:
        """An input beside the data, such as one of another size. It has to be about as good as the data's examples."""
        rows = next((len(tensor) for tensor in trial.inputs.tensors().values() if tensor.dim()), 1)
        batch = Batch(trial.inputs, [Example(trial.name, "")] * rows)
        ours, theirs = self._outputs(trial.eager), self._outputs(got)
        for path in (path for path in ours if path in theirs):
            pair = self._pair(path, ours[path], theirs[path], batch)
            if pair and (error := float(pair.relative_errors().max())) > self._farthest.get(path, (0.0,))[0]:
                self._farthest[path] = error, trial

    def _keep_worst(self, metric: str, values: Sequence[float], examples: Sequence[Example], pair: Pair) -> None:
        sign = 1 if metric in requirement.LOWER_IS_BETTER else -1
        for number, (value, example) in enumerate(zip(values, examples, strict=True), self.count):
            entry = (sign * value, -number, value, replace(example, value=batches.shown(example)))
            (heapq.heappush if len(self._worst) < _WORST else heapq.heappushpop)(self._worst, entry)
        if not self._varies:
            sums = pair.eager[:, 0].double().nan_to_num(0, 0, 0).square().sum(1).tolist()
            self._first_sum = sums[0] if self._first_sum is None else self._first_sum
            self._varies = any(each != self._first_sum for each in sums)

    def _interval(self, key: _Key, copies: float = 1) -> tuple[float, float]:
        low, high = intervals.of_mean(self._values[key], formulas.bounds(key[0]), self._steps.get(key, 0), copies)
        return _shown(key[0], low), _shown(key[0], high)

    def _metrics(self) -> Iterator[Metric]:
        for key in (key for key in self._wanted if self._values[key]):
            interval, is_enough = self._interval(key), len(self._values[key]) >= _FEWEST_EXAMPLES
            own = [each for each in self._requirements if each.metric == key[0] and key in self._required]
            met = {str(each): each.decide(*interval) if is_enough else None for each in own}
            value = _shown(key[0], statistics.fmean(self._values[key]))
            yield Metric(name=key[0], output=key[1], value=value, interval=interval, requirements=met)

    def record(self) -> Quality:
        worst = [
            WorstExample(
                where=each.where, value=_shown(self._wanted[0][0], value), text=each.value, picture=_picture(each)
            )
            for _, _, value, each in sorted(self._worst, reverse=True)
        ]
        return Quality(examples=self.count, metrics=list(self._metrics()), worst=worst)

    def conclusions(self) -> Iterator[Conclusion]:
        quality = self.record()
        for metric in quality.metrics:
            for text, is_met in metric.requirements.items():
                yield self._conclusion(metric, text, is_met, quality)
                yield Conclusion(metric.output, Finding.HELD)
        for path, (error, trial) in self._farthest.items():
            usual = max(self._errors[path], default=math.inf)
            if error > max(_OUTLIER * usual, _LEAST_OUTLIER) and any(path == each for _, each in self._required):
                reason = f"on input '{trial.name}', {path} is off by {error:.2g} of its norm"
                reason += f", but by at most {usual:.2g} on the data"
                yield Conclusion(path, Finding.DIFFERS, reason, differences={path: signature.size(error)}, trial=trial)
        if not self._varies:
            why = "eager's output is the same for every example" if self._required else "no output has a row for each"
            yield Conclusion("the metrics", Finding.NOT_CHECKED, f"the check could not have failed: {why}")

    def _conclusion(self, metric: Metric, text: str, is_met: bool | None, quality: Quality) -> Conclusion:
        item, interval = requirement_item(text), "{:.4g} to {:.4g}".format(*metric.interval)
        words = f"{metric.name} of {metric.output} is {metric.value:.4g} ({interval}) on {self.count:,} examples"
        if is_met:
            return Conclusion(item, Finding.HELD)
        if is_met is False:
            worst = f". The worst example is {quality.worst[0].where}" if quality.worst else ""
            missed = {f"{metric.name} of {metric.output}": "missed"}
            return Conclusion(item, Finding.DIFFERS, f"{words}, which misses {text}{worst}", differences=missed)
        key, asked = (metric.name, metric.output), requirement.parse(text)
        needed = intervals.examples_needed(self.count, lambda n: asked.decide(*self._interval(key, n)) is not None)
        advice = f"about {max(needed, 2 * _FEWEST_EXAMPLES):,} examples would" if needed else "it lies on the limit"
        return Conclusion(item, Finding.NOT_CHECKED, f"{words}, which does not decide {text}; {advice}", advice="")


def _shown(metric: str, value: float) -> float:
    return math.exp(min(value, 700)) if metric == "perplexity_ratio" else float(value)


def _picture(example: Example) -> str:
    if example.picture is None:
        return ""
    image, file = images.read(example.picture), io.BytesIO()
    image.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    image.save(file, "JPEG")
    return base64.b64encode(file.getvalue()).decode()
