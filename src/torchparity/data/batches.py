"""Real examples as batches that fit the back end's shapes. Only one batch is in memory at a time."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from torchparity.common.errors import UsageError, describe, unknown
from torchparity.data.readers import Source
from torchparity.models import names
from torchparity.models.built import Built
from torchparity.models.case_options import CaseOptions
from torchparity.models.decoding import TOKENS
from torchparity.models.examples import Batch, Example, Fit
from torchparity.models.inputs import Inputs
from torchparity.models.loaded import LoadedModel
from torchparity.results import provenance

_USUAL_ROWS, _USUAL_PROMPTS = 16, 8
_SHOWN_TEXT = 300


class Data:
    def __init__(
        self, built: Built, loaded: LoadedModel, options: CaseOptions, shapes: Mapping[str, Sequence[int | None]] | None
    ) -> None:
        """``shapes`` are those of an existing file's inputs. Other back ends take the example's, but for its axes."""
        self._built, self._loaded, self._given, self._notes = built, loaded, options.data, dict[str, None]()
        self._options, self._label_column = options, options.label_column
        tensors, dynamic = loaded.example.tensors(), loaded.dynamic_dims()
        own = {
            n: [None if d in dynamic.get(n, ()) else size for d, size in enumerate(t.shape)] for n, t in tensors.items()
        }
        limits = {dim: bound.axis.max for bound in loaded.axes for dims in bound.dims.values() for dim in dims}
        if shapes and not set(shapes) & set(own):  # They are matched by order.
            shapes = dict(zip(own, shapes.values(), strict=False))
        self._fit = Fit({} if loaded.generation else shapes or own, None if shapes else limits.get(1))
        self._fixed_rows = next((shape[0] for shape in self._fit.shapes.values() if shape), None)
        usual = _USUAL_PROMPTS if loaded.generation else min(_USUAL_ROWS, limits.get(0) or _USUAL_ROWS)
        self._rows = self._fixed_rows or options.data_batch_size or usual
        self._classes = {name.casefold(): number for name, number in built.classes.items()}

    def batches(self) -> Iterator[Batch]:
        self._fit.changes = Counter()
        is_file = isinstance(self._given, str | Path) and Path(self._given).exists()
        count = 0
        for count, batch in enumerate(self._from_file() if is_file else self._from_calls(), 1):  # noqa: B007
            yield batch
        if not count:
            raise UsageError(f"{self._given if is_file else 'the data'} has no examples")

    def notes(self) -> list[str]:
        return [*self._notes, *(f"{count:,} {change}" for change, count in self._fit.changes.items())]

    def class_of(self, example: Example) -> int | None:
        if example.label is None:
            return None
        text = str(example.label).strip().casefold()
        if text in self._classes or text.removesuffix(".0").isdecimal():
            return self._classes[text] if text in self._classes else int(text.removesuffix(".0"))
        if example.picture or not (self._classes or self._label_column):
            self._notes[
                f"labels such as {example.label!r} name no class of the model, so accuracy was not measured"
            ] = None
            return None
        raise unknown("label", str(example.label), self._built.classes, example.where)

    @functools.cached_property
    def _source(self) -> Source:
        options, arguments = self._options, list(self._loaded.example.tensors())
        return Source(
            Path(self._given), options.columns, options.label_column, options.encoding, self._notes, arguments
        )

    def _from_file(self) -> Iterator[Batch]:
        examples, usual = self._source.examples(), self._loaded.example.tensors()
        for first in examples:
            if isinstance(first.value, dict):
                first = replace(first, value=self._by_argument(first))
                if all(first.value[name].ndim == usual[name].dim() for name in first.value):  # a whole call
                    yield self._batch(self._loaded.example.with_leaves(self._as_tensors(first.value)), first.where)
                    continue
            group = [first, *itertools.islice(examples, self._rows - 1)]
            self._fit.real = len(group)
            values = [each.value for each in group + group[-1:] * ((self._fixed_rows or 0) - len(group))]
            try:
                inputs = self._inputs(self._preprocess(values, group))
            except UsageError:
                raise
            except Exception as error:
                raise UsageError(
                    f"cannot make inputs of {Batch(self._loaded.example, group).name}: {describe(error)}"
                ) from None
            yield Batch(inputs, group)

    def _by_argument(self, example: Example) -> dict[str, Any]:
        usual = list(self._loaded.example.tensors())
        if len(usual) == len(example.value) == 1:
            return {usual[0]: next(iter(example.value.values()))}
        for name in (name for name in example.value if name not in usual):
            raise unknown("argument", name, usual, str(self._given))
        if missing := [name for name in usual if name not in example.value]:
            raise UsageError(f"{self._given} has no array for {', '.join(missing)}")
        return dict(example.value)

    def _as_tensors(self, values: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        usual, tensors = self._loaded.example.tensors(), {name: torch.as_tensor(each) for name, each in values.items()}
        for name in (name for name in tensors if tensors[name].is_floating_point() > usual[name].is_floating_point()):
            raise UsageError(f"{self._given}: {name} holds floats, but the model takes {usual[name].dtype}")
        return {name: tensor.to(usual[name]) for name, tensor in tensors.items()}

    def _preprocess(self, values: list[Any], group: list[Example]) -> Any:
        example, own = self._loaded.example, self._built.target.preprocess
        if isinstance(values[0], dict):
            rows = [self._as_tensors(self._by_argument(Example("", value))) for value in values]
            return example.with_leaves({name: torch.stack([row[name] for row in rows]) for name in rows[0]})
        if own or self._built.preprocess:
            return own(values) if own else self._built.preprocess and self._built.preprocess(values, self._fit)
        (name, like), *others = example.tensors().items()
        is_one_number = isinstance(values[0], str) and bool(group) and like.shape[1:].numel() == 1
        if others or not (type(values[0]) in (list, tuple) or is_one_number):
            raise UsageError(
                f"the target does not say how to make inputs of {self._given}; give Target(preprocess=...)"
            )
        cells = [self._source.numbers(each) for each in group + group[-1:] * (len(values) - len(group))]
        numbers = torch.tensor(cells, dtype=torch.float64).reshape(len(values), *like.shape[1:])
        if not like.is_floating_point() and not torch.equal(numbers.to(like.dtype).double(), numbers):
            raise UsageError(
                f"{Batch(example, group).name}: the model takes {like.dtype}, which cannot hold these numbers"
            )
        return example.with_leaves({name: numbers.to(like)})

    def _inputs(self, made: Any) -> Inputs:
        loaded = self._loaded
        if loaded.generation and not isinstance(made, Inputs):
            made = Inputs((), _prompt(made, loaded.example), ())
        elif not isinstance(made, Inputs):
            made = loaded.example.another(loaded.module, made)
        inputs: Inputs = loaded.convert(made)
        if loaded.generation:
            with loaded.autocast():
                return replace(inputs, kwargs=loaded.generation.with_tokens(inputs.kwargs))
        return inputs

    def _batch(self, inputs: Inputs, where: str, text: str = "") -> Batch:
        """Of a whole call. Its rows are the examples."""
        first = next(iter(inputs.tensors().values()), torch.empty(()))
        rows = len(first) if first.dim() else 1
        return Batch(inputs, [Example(f"{where}, row {n + 1}" if rows > 1 else where, text) for n in range(rows)])

    def _from_calls(self) -> Iterator[Batch]:
        if self._given is None:
            yield from self._own_examples()
            return
        calls: Iterable[Any] | Callable[[], Iterable[Any]] = self._given
        name = "the data"
        with provenance.users_code():
            if isinstance(self._given, str):
                name, calls = self._given, names.resolve(names.split(self._given))
            items = iter(calls() if callable(calls) else calls)
        for number in itertools.count(1):
            try:
                with provenance.users_code():
                    item = next(items)
                value = self._preprocess([item], []) if isinstance(item, str) else item
                yield self._batch(self._inputs(value), f"{name}, input {number}", item if isinstance(item, str) else "")
            except StopIteration:
                return
            except Exception as error:
                raise UsageError(f"{name}, input {number}: {describe(error)}") from None

    def _own_examples(self) -> Iterator[Batch]:
        loaded, own = self._loaded, self._built.own_examples
        what = "built-in prompts" if own else "the target's own inputs"
        self._notes[f"no --data was given, so the metrics are of {what}"] = None
        for number, (text, prompt) in enumerate(own() if own else (), 1):
            yield self._batch(self._inputs(prompt), f"prompt {number}", text)
        for number, inputs in enumerate(() if own else [loaded.example, *loaded.more_inputs], 1):
            yield self._batch(inputs, f"input {number}")


def shown(example: Example) -> str:
    """A text example, for a report."""
    texts = [example.value] if isinstance(example.value, str) else example.value if type(example.value) is tuple else []
    return " | ".join(texts)[:_SHOWN_TEXT]


def attach(
    built: Built, loaded: LoadedModel, options: CaseOptions, shapes: Mapping[str, Sequence[int | None]] | None
) -> LoadedModel:
    """A library's model, whose example is made up, gets the first batch as its example."""
    data = Data(built, loaded, options, shapes)
    first = next(data.batches()).inputs
    fits = all(bound.size(first) > 1 for bound in loaded.axes) and options.data is not None
    if built.preprocess and fits:
        loaded = replace(loaded, example=first, more_inputs=[] if shapes else loaded.more_inputs)
    return replace(loaded, data=data)


def _prompt(made: Any, example: Inputs) -> dict[str, Any]:
    """By name. Token ids that come without a mask have no padding."""
    if not isinstance(made, Mapping):
        names = [name for name in example.kwargs if name != TOKENS]
        made = dict(zip(names, made if isinstance(made, tuple | list) else [made], strict=False))
    prompt = dict(made)
    if "attention_mask" in example.kwargs and "input_ids" in prompt:
        prompt.setdefault("attention_mask", torch.ones_like(prompt["input_ids"]))
    return prompt
