"""Seeded samples of an OpInfo entry, packed into one module."""

import functools
import itertools
import random
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchparity.common import private_api
from torchparity.common.flags import SAMPLES
from torchparity.hardware import devices
from torchparity.models import dispatch, tree
from torchparity.models.built import Built
from torchparity.models.case_options import CaseOptions
from torchparity.models.inputs import Inputs
from torchparity.models.loaded import AUTOCASTS
from torchparity.models.loading import seed_everything
from torchparity.models.suites.operator_table import table
from torchparity.models.target import Target
from torchparity.results.failure import CaseFailed
from torchparity.results.record import Stage, Status

_MOST_GENERATED = 2048
_SPECIAL_VALUES = (float("nan"), float("inf"), float("-inf"))


@functools.cache
def database() -> dict[str, Any]:
    """The OpInfo entries by name. This is a private API of torch."""
    entries = private_api.get("torch.testing._internal.common_methods_invocations:")

    # Entries that may draw random numbers reseed on each call, which no exporter can trace.
    # Without that, their samples that draw none, such as attention without dropout, can be compared.
    entries.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    return {info.full_name: info for info in private_api.get(f"{entries.__name__}:op_db")}


def warm_up() -> None:
    """Read the database once, before workers are forked."""
    if not devices.has_accelerators():
        database()


@dataclass(frozen=True)
class Sample:
    number: int  # its place among all that the entry generates
    inputs: Inputs
    second: Inputs  # the same call on other values

    @property
    def is_degenerate(self) -> bool:
        """Whether its first tensor is 0-d, or any is empty."""
        tensors = list(self.inputs.tensors().values())
        return bool(tensors) and (tensors[0].dim() == 0 or any(not tensor.numel() for tensor in tensors))

    def __str__(self) -> str:
        def show(_: str, leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return getattr(leaf, "__name__", leaf) if callable(leaf) else leaf
            return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"

        words = [str(tree.rebuild(arg, "", show)) for arg in self.inputs.args]
        words += [f"{key}={tree.rebuild(value, '', show)}" for key, value in self.inputs.kwargs.items()]
        return f"sample {self.number} ({', '.join(words)[:140]})".replace("'", "")


def _generate(info: Any, dtype: torch.dtype, device: str, seed: int, training: bool) -> list[Inputs]:
    seed_everything(seed)
    generated = itertools.islice(info.sample_inputs_func(info, device, dtype, training), _MOST_GENERATED)
    calls = [((sample.input, *sample.args), sample.kwargs) for sample in generated]
    return [Inputs(args, dict(kwargs), tuple(f"arg{i}" for i in range(len(args)))) for args, kwargs in calls]


def _runs(function: Callable[..., Any], inputs: Inputs, device: torch.device) -> bool:
    if any(tensor.layout != torch.strided for tensor in inputs.tensors().values()):
        return False
    before = devices.torch_random_state(device)
    try:
        given = inputs.clone()
        function(*given.args, **given.kwargs)
    except Exception:
        return False
    return before == devices.torch_random_state(device)


def samples(
    name: str, dtype: torch.dtype, device: str, seed: int = 0, *, most: int = SAMPLES, training: bool = False
) -> list[Sample]:
    """At most ``most`` of those that eager runs without drawing random numbers, chosen by the seed.

    The degenerate ones come last.
    """
    info, place = database()[name], torch.device(device)
    with warnings.catch_warnings(action="ignore"):
        first, second = (_generate(info, dtype, device, seed + draw, training) for draw in (0, 1))
        order = random.Random(seed).sample(range(len(first)), len(first))
        runnable = (n for n in order if _runs(info.op, first[n], place))
        numbers = list(itertools.islice(runnable, most))
        if all(Sample(n, first[n], first[n]).is_degenerate for n in numbers):  # They alone would show nothing.
            better = next((n for n in runnable if not Sample(n, first[n], first[n]).is_degenerate), None)
            numbers[-1:] = numbers[-1:] if better is None else [better]
        numbers.sort()
        chosen = [Sample(n, first[n], _other_values(info.op, first[n], second[n : n + 1], place)) for n in numbers]
    return sorted(chosen, key=lambda sample: sample.is_degenerate)


def _other_values(
    function: Callable[..., Any], inputs: Inputs, candidates: list[Inputs], device: torch.device
) -> Inputs:
    """The second draw's tensors in the first draw's call, where they fit it."""

    def outline(given: Inputs) -> list[Any]:
        return [(name, tensor.shape, tensor.dtype) for name, tensor in given.tensors().items()]

    for candidate in candidates:
        if outline(candidate) == outline(inputs):
            tensors = candidate.tensors()
            other = inputs.substitute(lambda name, _: tensors[name])  # noqa: B023 (called at once)
            if _runs(function, other, device):
                return other
    return inputs


class Packed(torch.nn.Module):
    """All the samples' calls in one graph. Their tensors are its inputs; all else is constant.

    For fusion, each result is multiplied by a buffer that holds True. That keeps its values and its dtype, which a
    compiler cannot know.
    """

    factor: torch.Tensor | None

    def __init__(self, function: Callable[..., Any], calls: Sequence[Inputs], *, for_fusion: bool = False) -> None:
        super().__init__()
        self.register_buffer("factor", torch.tensor(True) if for_fusion else None)
        self.function = function
        self.templates = [_template(call) for call in calls]

    def forward(self, tensors: list[list[torch.Tensor]]) -> list[Any]:
        return self._results(tensors, 0, len(tensors))

    def _results(self, tensors: list[list[torch.Tensor]], start: int, stop: int) -> list[Any]:
        """By halves, and not in a loop: a graph break inside a loop makes dynamo leave the whole function to eager."""
        if stop - start > 1:
            middle = (start + stop) // 2
            return self._results(tensors, start, middle) + self._results(tensors, middle, stop)
        args, kwargs = _fill(self.templates[start], tensors[start])
        result = self.function(*args, **kwargs)
        return [result if self.factor is None else _multiplied(result, self.factor)]


def _multiplied(value: Any, factor: torch.Tensor) -> Any:
    if isinstance(value, tuple | list):
        return [_multiplied(item, factor) for item in value]
    # torch does not promote the wide unsigned types.
    is_plain = isinstance(value, torch.Tensor) and not value.is_complex() and value.dtype != torch.uint64
    return value * factor if is_plain else value


@dataclass(frozen=True)
class _Slot:
    index: int


def _template(call: Inputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
    names = list(call.tensors())
    slotted = call.substitute(lambda name, _: _Slot(names.index(name)))  # type: ignore[arg-type, return-value]
    return slotted.args, slotted.kwargs


def _fill(value: Any, tensors: list[torch.Tensor]) -> Any:
    """Plain enough for dynamo to trace, which ``tree.rebuild`` is not."""
    if isinstance(value, _Slot):
        return tensors[value.index]
    if type(value) in (tuple, list):
        return type(value)([_fill(item, tensors) for item in value])
    if type(value) is dict:
        return {key: _fill(item, tensors) for key, item in value.items()}
    return value


@dataclass(frozen=True)
class OperatorSamples:
    operator: str
    samples: Sequence[Sample]
    options: CaseOptions

    @property
    def names(self) -> Sequence[str]:
        return [str(sample) for sample in self.samples]

    @property
    def numbers(self) -> Sequence[int]:
        return [sample.number for sample in self.samples]

    def is_degenerate(self, index: int) -> bool:
        return self.samples[index].is_degenerate

    def kind(self, index: int) -> Hashable:
        sample = self.samples[index]
        given = sample.inputs.clone()
        with dispatch.recording() as operators:
            database()[self.operator].op(*given.args, **given.kwargs)
        leaves = sample.inputs.leaves().values()
        settings = (leaf if isinstance(leaf, str | bool | torch.dtype) else type(leaf) for leaf in leaves)
        dtypes = (tensor.dtype for tensor in sample.inputs.tensors().values())
        return frozenset({*operators, *settings, *dtypes}), sample.is_degenerate

    def pack(self, indices: Sequence[int]) -> Built:
        def arguments(calls: Sequence[Inputs]) -> tuple[list[list[torch.Tensor]]]:
            # Copied one by one, because samples share tensors and some operators write to theirs.
            pairs = [zip(call.clone().tensors().values(), call.tensors().values(), strict=True) for call in calls]
            return ([[copy.requires_grad_(tensor.requires_grad) for copy, tensor in each] for each in pairs],)

        chosen = [self.samples[index] for index in indices]
        calls = [sample.inputs for sample in chosen]
        more = [arguments([sample.second for sample in chosen])]
        if table()[self.operator].special_values and not self.options.training:
            more.append(arguments([call.substitute(_with_special_values) for call in calls]))
        packed = Packed(database()[self.operator].op, calls, for_fusion=self.options.for_fusion)
        target = Target(packed, arguments(calls), more_inputs=more, probes=False)
        return Built(target, None, replace(self, samples=chosen), constants_count=True)


def load(name: str, options: CaseOptions) -> Built:
    if name not in database():
        raise CaseFailed(Status.SKIPPED, Stage.LOAD, f"torch {torch.__version__} has no OpInfo entry named {name}")
    dtype, device = "float32" if options.dtype in AUTOCASTS else options.dtype, options.device or "cpu"
    kind, most = getattr(torch, dtype), options.samples or SAMPLES
    training = options.training and dtype in table()[name].gradients
    if not (chosen := samples(name, kind, device, options.seed, most=most, training=training)):
        raise CaseFailed(Status.SKIPPED, Stage.LOAD, f"eager runs no sample in {options.dtype} on {device}")
    return OperatorSamples(name, chosen, options).pack(range(len(chosen)))


def _with_special_values(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if name != "arg0" or not tensor.is_floating_point():
        return tensor
    values = tensor.flatten().clone()
    for offset, special in enumerate(_SPECIAL_VALUES):
        values[2 * offset :: 7] = special
    return values.view(tensor.shape)
