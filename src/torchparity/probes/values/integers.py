"""Integers across their type's range: pixels and sound samples, and times, ids and counters that float32 cannot hold.

Whether an input is rather an index, a length or a position shows in what eager does with its values.
"""

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from torchparity.calls.flow import ESCAPES, Flow, Labels, name_of, tensors_in
from torchparity.calls.trial import Proposal
from torchparity.models.inputs import Calls, Inputs
from torchparity.probes.base import Probe, groups, in_turns, most_of
from torchparity.probes.values import derived, edges

Change = Callable[[torch.Tensor], torch.Tensor]
_NARROW, _WIDE = (torch.uint8, torch.int8, torch.int16, torch.uint16), (torch.int32, torch.int64)
_LARGEST_INDEX = 2**22
_LENGTHS = re.compile(r"(?<![a-z])(len|length)s?(?![a-z])", re.IGNORECASE)  # as in `x_lens`
_UNIX_TIME = 1_700_000_000

# Operators that take a size, a count or a class from a tensor's values, and those that take a position as an angle.
_TAKE_SMALL_VALUES = ESCAPES | {
    "arange", "linspace", "eye", "zeros", "ones", "empty", "rand", "randn", "randperm", "bincount", "one_hot",
    "embedding", "embedding_bag", "cross_entropy", "nll_loss", "ctc_loss", "interpolate", "sin", "cos", "tan", "polar",
    "__rpow__", "__rlshift__", "exp2",
}  # fmt: skip
# The same for all operands but the first.
_TAKE_SMALL_LATER = {
    "__getitem__", "take", "take_along_dim", "narrow", "split", "tensor_split", "repeat_interleave", "repeat", "tile",
    "expand", "pad", "roll", "new_zeros", "new_ones", "new_empty", "_pack_padded_sequence", "pow", "__pow__", "ldexp",
    "__lshift__", "__rshift__", "bitwise_left_shift", "bitwise_right_shift",
}  # fmt: skip
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne", "less", "greater", "searchsorted", "bucketize"}
_PRODUCTS, _POWERS = {"mul", "multiply", "matmul"}, {"prod", "square", "pow"}


class _OnlyAsNumbers(Flow):
    """Stops a call before it takes a large value from these inputs for an index, a size, a length or a position.

    ``usual`` is the largest of their values in the example. Unlike times and ids, widths and coordinates are multiplied
    with each other, so ``largest_product`` stops those.
    """

    def __init__(self, names: Sequence[str], usual: int, largest_product: float) -> None:
        super().__init__()
        self._names, self._usual, self._largest_product = frozenset(names), usual, largest_product

    @contextmanager
    def calling(self, inputs: Inputs) -> Iterator[None]:
        for name, tensor in inputs.tensors().items():
            self.add(tensor, frozenset([name]))
        with self:
            yield

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], labels: Labels) -> tuple[Any, Labels]:
        name, operands = name_of(func), tensors_in([*args, *kwargs.values()])
        is_changed = bool(labels & self._names)
        if is_changed:
            for tensor in _must_be_small(name, args, kwargs):
                # On the CPU an index out of range is an error that drops the input. On a GPU it ends the process.
                self._require_at_most(tensor, _LARGEST_INDEX if tensor.is_cpu else self._usual)
        if is_changed and name.strip("_") in _COMPARISONS:
            for end in filter(None, map(self._end_of_range, operands)):
                for tensor in operands:  # What is compared with a range of positions is a length or a position.
                    self._require_at_most(tensor, max(end, self._usual))
        result = func(*args, **kwargs)
        is_product = name.strip("_") in _PRODUCTS and len(operands) == 2 and all(map(self.labels, operands))
        if is_changed and (is_product or name.strip("_") in _POWERS) and getattr(result, "dtype", None) == torch.int64:
            self.add(result, labels)
            self._require_at_most(result, self._largest_product)
        return result, labels

    def _is_changed(self, tensor: torch.Tensor) -> bool:
        return bool(self.labels(tensor) & self._names)

    def _require_at_most(self, tensor: torch.Tensor, limit: float) -> None:
        if self._is_changed(tensor) and not tensor.is_complex() and (tensor.cpu().double().abs() > limit).any():
            raise ValueError("the model is not meant for such values")

    def _end_of_range(self, tensor: torch.Tensor) -> float | None:
        """For a tensor like ``arange``."""
        if self._is_changed(tensor) or tensor.is_complex():
            return None
        places = tensor.cpu().double().unique()
        return float(places[-1]) + 1 if len(places) > 1 and (places.diff() == 1).all() else None


def _must_be_small(name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    has_only_counts = name == "repeat_interleave" and len(args) + len(kwargs) == 1
    if name in _TAKE_SMALL_VALUES or has_only_counts:
        return tensors_in([*args, *kwargs.values()])
    if name in _TAKE_SMALL_LATER:
        return tensors_in([*args[1:], *kwargs.values()])
    if name == "__setitem__":
        return tensors_in(args[1])
    if name.startswith(("index_", "gather", "scatter")):
        return tensors_in([*args[2:3], kwargs.get("index")])
    return []


def _spread(values: torch.Tensor, low: int, high: int, seed: int) -> torch.Tensor:
    """From ``low`` to ``high``, in the same order and with the same repeats."""
    distinct, places = values.cpu().long().unique(return_inverse=True)
    drawn = torch.randint(low, high, distinct.shape, generator=torch.Generator().manual_seed(seed)).sort().values
    drawn[0], drawn[-1] = low, high
    return drawn[places]


def _large(values: torch.Tensor, low: int, high: int, seed: int) -> torch.Tensor:
    """Negative values stay negative."""
    return _spread(values, -high if values.min() < 0 else low, high, seed)


def _whole_range(values: torch.Tensor, seed: int) -> torch.Tensor:
    info = torch.iinfo(values.dtype)
    if derived.is_ordered(values.long()):
        drawn = _spread(values, info.min, info.max, seed)
    else:
        drawn = torch.randint(info.min, info.max + 1, values.shape, generator=torch.Generator().manual_seed(seed))
    return drawn if (values == 0).any() else drawn.where(drawn != 0, 1)  # It may be a divisor.


class IntegerRanges(Probe):
    def budget(self) -> float:
        return 0.2

    def fewest(self) -> int:
        return 2

    def proposals(self) -> Iterator[Proposal]:
        seed = self.loaded.seed
        narrow: dict[str, Change] = {
            "across the type's whole range": lambda t: _whole_range(t, seed + int(t.long().sum()) % 1000),
            "at the type's largest value": lambda t: torch.full(t.shape, torch.iinfo(t.dtype).max),
            "at the type's smallest value": lambda t: torch.full(t.shape, torch.iinfo(t.dtype).min),
            "spread to both ends of the type's range": lambda t: _spread(t, *_ends(t), seed),
        }
        wide: dict[str, Change] = {
            "spread as far as 2^31": lambda t: _large(t, 2**24 + 1, 2**31 - 2**16 - 1, seed),
            f"raised by {_UNIX_TIME}, like Unix times": lambda t: _raised(t, _UNIX_TIME),
            "raised by 2^24": lambda t: _raised(t, 2**24 + 1),
            "spread as far as 2^27": lambda t: _large(t, 2**24 + 1, 2**27 - 1, seed + 1),
        }
        return in_turns(self._proposals(_NARROW, narrow), self._proposals(_WIDE, wide))

    def _proposals(self, dtypes: Sequence[torch.dtype], changes: Mapping[str, Change]) -> Iterator[Proposal]:
        is_scripted = any(isinstance(layer, torch.jit.ScriptModule) for layer in self.loaded.module.modules())
        if dtypes != _NARROW and (is_scripted or self.profile.lost_track):
            return  # Out of sight, a huge value may become the length of a loop.
        tensors = {
            name: tensor
            for name, tensor in edges.dense(self.example).items()
            if tensor.dtype in dtypes and not self._is_flags(name, tensor) and not self._is_lengths(name)
        }
        if not tensors:
            return
        largest = max(int(tensor.long().abs().max()) for tensor in tensors.values())
        first = next(iter(changes.values()))

        def are_numbers(names: Sequence[str]) -> bool:
            calls = Calls.single(self._changed(names, first))
            monitor = _OnlyAsNumbers(names, largest, math.inf if self.level == "extreme" else 2**31)
            return self.reference.try_eager(calls, monitor)[0] is not None

        numbers = most_of(list(tensors), are_numbers)
        # Together first. Then each alone, since a divisor that grows with its dividend leaves the result small.
        for names in [numbers, *filter(are_numbers, groups(numbers))] if len(numbers) > 1 else groups(numbers):
            subject = " and ".join(names) if len(names) < 4 else f"{names[0]} and {len(names) - 1} other inputs"
            for how, change in changes.items():
                make = functools.partial(self._changed, names, change)
                yield Proposal(f"{subject} {how}", make, is_typical=False, extreme=self.level == "extreme")

    def _is_lengths(self, name: str) -> bool:
        """A model may only work out the lengths of its outputs from them, which shows nothing in what eager does."""
        return self.level != "extreme" and bool(_LENGTHS.search(name))

    def _is_flags(self, name: str, tensor: torch.Tensor) -> bool:
        values = tensor.long()
        is_binary = bool(((values == 0) | (values == 1)).all())
        # An image of zeros is a common dummy, and no mask.
        is_blank_image = tensor.dtype in _NARROW and tensor.dim() > 2 and not values.any()
        return (is_binary and not is_blank_image) or edges.is_mask(name, values, self.profile.watch)

    def _changed(self, names: Sequence[str], change: Change) -> Inputs:
        return self.example.map(lambda name, t: derived.laid_out(change(t), t) if name in names else t)


class HugeIntegers(IntegerRanges):
    """Past 2^31 a runtime's 32-bit integers end, and past 2^53 a detour through float64 shows."""

    level = "extreme"

    def proposals(self) -> Iterator[Proposal]:
        seed = self.loaded.seed
        changes: dict[str, Change] = {
            "spread as far as 2^41": lambda t: _large(t, 2**31 + 1, 2**41 - 1, seed),
            "spread as far as 2^55": lambda t: _large(t, 2**53 + 1, 2**55 - 1, seed),
            "raised by 2^53": lambda t: _raised(t, 2**53 + 1),
            "raised by 2^32": lambda t: _raised(t, 2**32),
        }
        return self._proposals([torch.int64], changes)


def _ends(values: torch.Tensor) -> tuple[int, int]:
    return torch.iinfo(values.dtype).min, torch.iinfo(values.dtype).max


def _raised(values: torch.Tensor, amount: int) -> torch.Tensor:
    """The differences stay as they are, also between inputs. Values that are that large already stay too."""
    return values if values.max() >= amount // 4 else values + amount
