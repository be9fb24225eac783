"""Following an eager call operator by operator, and which tensors each result was computed from."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from torchparity.models.inputs import Inputs

Labels = frozenset[Any]
# These hand a tensor's contents to Python, where no tracer can follow.
ESCAPES = frozenset(
    {"__bool__", "__int__", "__float__", "__index__", "__array__", "__contains__", "item", "tolist", "numpy"}
    | {"equal", "allclose", "is_nonzero"}
)
NOT_THE_MODEL = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/", "<")


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Of an operator's arguments or result."""
    if not isinstance(value, (tuple, list)):
        return [value] if isinstance(value, torch.Tensor) else []
    found = []
    for item in value:
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, (tuple, list)):
            found += tensors_in(item)
    return found


def name_of(func: Any) -> str:
    """Without the overload, or the underscore that marks an operator as in place."""
    name: str = getattr(func, "__name__", "").partition(".")[0]
    return name if name.endswith("__") else name.removesuffix("_")


def model_frame() -> FrameType | None:
    """The innermost frame of the model's own code."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(NOT_THE_MODEL):
        frame = frame.f_back
    return frame


class Monitor(TorchFunctionMode):
    """Sees each call of a torch function that the model makes, and may change it."""

    @contextmanager
    def calling(self, inputs: Inputs) -> Iterator[None]:
        with self:
            yield

    def differentiating(self) -> AbstractContextManager[Any]:
        """In force during the backward pass."""
        return nullcontext()

    def returned(self, name: Any, output: Any) -> None:
        """Gets each leaf of the model's output."""

    def call(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():  # as inside torch.cond
            return func(*args, **kwargs or {})
        return self.call(func, args, kwargs or {})


class Flow(Monitor):
    """A tensor has the labels of all that it was computed from. Views share theirs."""

    def __init__(self) -> None:
        super().__init__()
        self._labels = WeakIdKeyDictionary()
        self.escaped: Labels = frozenset()  # of the values that Python has read, on which all later ones may depend
        self.outputs: dict[Any, Labels] = {}

    def knows(self, tensor: torch.Tensor) -> bool:
        return _memory(tensor) in self._labels

    def labels(self, value: Any) -> Labels:
        return frozenset().union(*(self._labels.get(_memory(tensor), ()) for tensor in tensors_in(value)))

    def add(self, value: Any, labels: Labels) -> None:
        for tensor in tensors_in(value):
            self._labels[_memory(tensor)] = self.labels(tensor) | labels

    def returned(self, name: Any, output: Any) -> None:
        self.outputs[name] = self.labels(output) | self.escaped

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], labels: Labels) -> tuple[Any, Labels]:
        """The result, and its labels. ``labels`` are those of the arguments."""
        return func(*args, **kwargs), labels

    def call(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = name_of(func)
        takes_shape_only = name.endswith("_like") or name.startswith("new_")
        read = args[:1] if name in ("to", "type_as", "view_as", "expand_as") else [*args, *kwargs.values()]
        result, labels = self.run(func, args, kwargs, frozenset() if takes_shape_only else self.labels(read))
        self.add(args[0] if name == "__setitem__" else result, labels)
        self.escaped |= labels if name in ESCAPES else frozenset()
        return result


def _memory(tensor: torch.Tensor) -> object:
    try:
        return tensor.untyped_storage()
    except (RuntimeError, NotImplementedError):  # sparse, or a wrapper
        return tensor
