"""What one eager call reveals about a model: its work, its decisions and thresholds, and how it uses its inputs."""

import copy
import linecache
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import torch

from torchparity.calls.flow import ESCAPES, NOT_THE_MODEL, Flow, Labels, model_frame, name_of, tensors_in
from torchparity.common.files import near
from torchparity.models.inputs import Inputs

# Work is counted so that one unit is roughly a nanosecond on one core. It never comes from a clock.
_CALL, _ELEMENT, _PRODUCT = 6000, 0.6, 0.025
_COMPARISONS = {name for base in ("gt", "ge", "lt", "le") for name in (base, f"__{base}__")}
_COMPARISONS |= {"greater", "greater_equal", "less", "less_equal"}
_WRITES = {"__setitem__", "scatter", "index_put", "index_copy", "put"}
_TO_NUMPY = ("numpy", "__array__")
_MOST_CHOICES, _MOST_NUMBERS = 256, 16


class Place(NamedTuple):
    file: str
    line: int
    occurrence: int  # in a loop, or in a layer that is used many times

    def __str__(self) -> str:
        return f"{near(Path(self.file).absolute())}:{self.line}"

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()


@dataclass(frozen=True)
class Read:
    """Python takes something out of a tensor that depends on the inputs. A tracer freezes it."""

    operator: str
    value: Any
    inputs: Labels  # on which the tensor depends
    numbers: Sequence[float]  # that the code around it might compare it with

    @property
    def text(self) -> str:
        return repr(self.value)[:200]


@dataclass
class IndexUse:
    """An integer input selects among ``limit`` rows or classes."""

    limit: int
    is_written: bool = False  # Then the result for repeated indices is undefined.


class Watch(Flow):
    """``sizes`` are those of the dynamic axes. With ``keep``, it holds on to the margins at that place."""

    def __init__(self, sizes: Sequence[int] = (), keep: Place | None = None) -> None:
        super().__init__()
        self.operators = 0  # how many were called
        self.decisions: dict[Place, Read] = {}
        self.thresholds: dict[Place, str] = {}  # "comparison", "number" or "choice"
        self.choices: dict[Place, tuple[int, list[int]]] = {}  # how many there are, and those that never came first
        self.margin: torch.Tensor | None = None
        self.direct_thresholds: dict[str, set[float]] = {}  # numbers that an input itself is compared with
        self.special_ids: dict[str, set[int]] = {}  # whole numbers that an input itself is tested for, as for padding
        self.indices: dict[str, IndexUse] = {}
        self.selectors: set[str] = set()  # boolean inputs that select rows
        self.attention_masks: set[str] = set()
        self.constants: dict[CodeType, list[float]] = {}  # the numbers in the model's functions
        self.settings: list[tuple[str, float]] = []  # the numbers among its layers' attributes, filled in by its owner
        self.globals: list[tuple[str, float]] = []  # the numbers that its functions name
        self._costs = defaultdict[tuple[int, ...], float](float)  # by how many dimensions have each axis's size
        self._largest: Counter[tuple[int, ...]] = Counter()
        self._sizes, self._keep, self._seen = sizes, keep, Counter[tuple[str, int, bool]]()
        self._inputs: dict[str, torch.Tensor] = {}

    @contextmanager
    def calling(self, inputs: Inputs) -> Iterator[None]:
        self._inputs = inputs.tensors()
        for name, tensor in self._inputs.items():
            self.add(tensor, frozenset([name]))
        with self:
            yield

    def work(self, growth: Sequence[float] = ()) -> float:
        """Of one call, with each axis that many times its size."""
        return sum(_grown(cost, powers, growth) for powers, cost in self._costs.items())

    def largest_tensor(self, growth: Sequence[float] = ()) -> float:
        return max((_grown(size, powers, growth) for powers, size in self._largest.items()), default=0)

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], labels: Labels) -> tuple[Any, Labels]:
        name = name_of(func)
        if self._keep and name == "detach":  # The gradient has to reach a value that NumPy is to get.
            return args[0], labels
        operands = (args[0].detach(), *args[1:]) if self._keep and name in _TO_NUMPY else args
        result = func(*operands, **kwargs)
        if (frame := model_frame()) and frame.f_code not in self.constants:
            named: dict[str, Any] = {each: frame.f_globals.get(each) for each in frame.f_code.co_names}
            found = (*frame.f_code.co_consts, *named.values())
            self.constants[frame.f_code] = [n for n in found if type(n) in (int, float)]
            self.globals += [(key, n) for key, n in named.items() if type(n) is int]
        if results := tensors_in(result):
            self._count(name, tensors_in([*args, *kwargs.values()]), results[0], bool(labels))
        if labels and args and isinstance(args[0], torch.Tensor):
            self._note_indices(name, args, kwargs)
            self._note_masks(name, args, kwargs)
            if frame and (name in ESCAPES or name in _COMPARISONS or name in ("argmax", "topk", "max")):
                key = frame.f_code.co_filename, frame.f_lineno, name in ESCAPES
                place = Place(*key[:2], self._seen[key])
                self._seen[key] += 1
                self._note_threshold(place, name, args, kwargs)
                if name in ESCAPES:
                    self.decisions[place] = Read(name, copy.copy(result), labels, _numbers_in(frame))
                    result = self.told(place, result, lambda tensor: func(tensor, *args[1:], **kwargs), args[0])
        return result, labels

    def told(self, place: Place, value: Any, read: Callable[[torch.Tensor], Any], tensor: torch.Tensor) -> Any:
        """What Python gets where it reads ``value`` from ``tensor``."""
        return value

    def _count(self, name: str, operands: list[torch.Tensor], result: torch.Tensor, may_grow: bool) -> None:
        self._costs[()] += _CALL
        self.operators += 1
        if result.layout != torch.strided or result.is_nested or _is_view(result, operands):
            return
        shape, products = list(result.shape), 0.0
        if name in ("linear", "bilinear") or name.startswith("conv"):
            products = operands[1].numel() / max(len(operands[1]), 1) if len(operands) > 1 and operands[1].dim() else 0
        elif name.strip("_") in ("matmul", "mm", "bmm", "addmm", "baddbmm", "einsum") and operands[-1].dim() > 1:
            products = operands[-1].shape[-2]
            shape.append(operands[-1].shape[-2])
        elif name == "scaled_dot_product_attention":
            products = 4 * operands[1].shape[-2]
            shape.append(operands[1].shape[-2])
        elif name in ("lstm", "gru", "rnn_tanh", "rnn_relu", "multi_head_attention_forward"):
            products = sum(t.numel() for t in operands if isinstance(t, torch.nn.Parameter)) / max(shape[-1], 1)

        def powers(dims: Sequence[int]) -> tuple[int, ...]:
            return tuple(min(2, max(dims.count(size), int(may_grow))) for size in self._sizes)

        self._costs[powers(shape)] += result.numel() * (_ELEMENT + _PRODUCT * products)
        growth = powers(list(result.shape))
        self._largest[growth] = max(self._largest[growth], result.numel())

    def _note_threshold(self, place: Place, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        first, margin = args[0], None
        if name in ESCAPES:
            place = place._replace(occurrence=-1 - place.occurrence)  # apart from the comparisons on its line
        if not first.is_floating_point() or not first.numel():
            return
        other = args[1] if len(args) > 1 else kwargs.get("other")
        if name in _COMPARISONS and other is not None:
            self.thresholds[place] = "comparison"
            margin = first - other if place == self._keep else None
            for direct in (
                n for n, tensor in self._inputs.items() if tensor is first and isinstance(other, int | float)
            ):
                self.direct_thresholds.setdefault(direct, set()).add(other)
        elif name in ("item", "__float__", "tolist", *_TO_NUMPY):
            self.thresholds[place], margin = "number", first
        elif name not in ESCAPES and first.dim() and 1 < first.shape[-1] <= _MOST_CHOICES:
            margin = first.reshape(-1, first.shape[-1])
            winners = set(margin.argmax(-1).tolist())
            self.thresholds[place] = "choice"
            self.choices[place] = first.shape[-1], [n for n in range(first.shape[-1]) if n not in winners]
        self.margin = margin if place == self._keep else self.margin

    def _note_indices(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        uses: list[tuple[Any, int]] = []
        if name in ("embedding", "embedding_bag") and len(args) > 1:
            index, table = args[:2] if args[1].is_floating_point() else args[1::-1]
            uses = [(index, len(table))]
        elif name == "one_hot":
            uses = [(args[0], args[1] if len(args) > 1 else kwargs.get("num_classes", -1))]
        elif name in ("__getitem__", "__setitem__"):
            keys = args[1] if isinstance(args[1], tuple) else (args[1],)
            plain = not any(key is None or key is Ellipsis for key in keys)
            uses = list(zip(keys, args[0].shape, strict=False)) if plain else []
        elif name.startswith(("index_", "gather", "scatter")):
            given = dict(zip(("input", "dim", "index"), args, strict=False)) | kwargs
            if isinstance(given.get("dim"), int) and args[0].dim():
                uses = [(given.get("index"), args[0].shape[given["dim"]])]
        for index, size in uses:
            if isinstance(index, torch.Tensor) and index.numel() and size > 0:
                self._note_index(index, size, name in _WRITES)

    def _note_index(self, index: torch.Tensor, size: int, is_written: bool) -> None:
        sources = self.labels(index)
        if len(sources) != 1 or (source := self._inputs.get(name := next(iter(sources)))) is None:
            return
        if index.dtype == torch.bool:
            self.selectors |= {name} if source.dtype == torch.bool else set()
        elif source.dtype in (torch.int64, torch.int32, torch.int16, torch.uint8):
            # The index may be the input plus an offset. Anything else, such as positions from a mask, tells nothing.
            ours, theirs = source.unique(), index.unique()
            if ours.shape == theirs.shape and len(offsets := (theirs - ours).unique()) == 1:
                use = self.indices.setdefault(name, IndexUse(size - int(offsets)))
                use.limit, use.is_written = min(use.limit, size - int(offsets)), use.is_written or is_written

    def _note_masks(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        masks = []
        if name.strip("_") in ("eq", "ne", "gt") and len(args) == 2 and type(args[1]) is int:
            for direct in (each for each, tensor in self._inputs.items() if tensor is args[0]):
                self.special_ids.setdefault(direct, set()).add(args[1])
        elif name == "scaled_dot_product_attention":
            masks = [*args[3:4], kwargs.get("attn_mask")]
        elif name == "multi_head_attention_forward":
            masks = [kwargs.get("attn_mask"), kwargs.get("key_padding_mask")]
        elif name == "masked_fill" and len(args) == 3 and isinstance(args[2], int | float) and args[2] <= -1e4:
            masks = [args[1]]
        elif name in ("masked_select", "nonzero"):
            self.selectors |= self.labels(args[-1])
        self.attention_masks |= self.labels(masks)


def _numbers_in(frame: FrameType) -> list[float]:
    """Those that a function names: literals, variables, and attributes of its layer and of that layer's config.

    The keys of a table count too, and so do the literals of a function that it calls.
    """
    code, layer = frame.f_code, frame.f_locals.get("self")
    found: list[Any] = [*code.co_consts, *frame.f_locals.values(), *map(frame.f_globals.get, code.co_names)]
    for holder in (layer, getattr(layer, "config", None)):
        found += map((vars(type(holder)) | getattr(holder, "__dict__", {})).get, code.co_names)
    for each in list(found):
        if isinstance(each, FunctionType) and not each.__code__.co_filename.startswith(NOT_THE_MODEL):
            found += each.__code__.co_consts
    for each in list(found):
        if isinstance(each, tuple | list | set | frozenset | dict) and len(each) <= _MOST_NUMBERS:
            found += each
    numbers = dict.fromkeys(each for each in found if type(each) in (int, float) and abs(each) < 2**31)
    return sorted(numbers, key=lambda number: number in (-1, 0, 1, 2))[:_MOST_NUMBERS]  # Those are mostly indices.


def _grown(amount: float, powers: Sequence[int], growth: Sequence[float]) -> float:
    for power, factor in zip(powers, growth, strict=False):
        amount *= factor ** (power if factor > 1 else min(power, 1))
    return amount


def _is_view(result: torch.Tensor, operands: list[torch.Tensor]) -> bool:
    strided = bool(operands) and operands[0].layout == torch.strided and result is not operands[0]
    return strided and result.untyped_storage().data_ptr() == operands[0].untyped_storage().data_ptr()
