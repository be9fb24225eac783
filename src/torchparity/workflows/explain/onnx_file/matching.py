"""Following an eager call beside the values of an existing file, to see what error each module adds itself.

Wherever a module's input or output has its counterpart in the file, eager goes on with the file's value. The next
difference is then that module's own, and is small enough to tell its counterpart from all other values.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchparity.calls import state
from torchparity.calls.flow import tensors_in
from torchparity.workflows.explain.onnx_file.onnx_values import Value, Values

_CLOSE, _ALIKE = 0.3, 0.5  # a relative error, and a cosine
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
Key = tuple[str, int, str]  # the module, the number of its call, and "input" or "output"


@dataclass
class Point:
    key: Key
    owner: str  # the module whose own code computed the value
    error: float
    value: Value | None  # None where nothing in the file is like it
    given: Tensor | None = None  # the input of the owner, if that is a layer
    difference: Tensor | None = None  # of the file's value from eager's


class Walk:
    """``real`` is the mask of positions that are no padding. Without ``follow``, eager keeps its own values."""

    def __init__(
        self,
        values: Values,
        paths: Mapping[nn.Module, str],
        real: Tensor | None,
        banned: Collection[Key],
        *,
        follow: bool,
    ) -> None:
        self._values, self._paths, self._real, self._banned, self._follow = values, paths, real, banned, follow
        self.points: list[Point] = []
        self._stack: list[tuple[str, Value | None, Tensor | None]] = []
        self._known: dict[tuple[int, int], tuple[Tensor, Tensor, Value | None]] = {}
        self._counts = Counter[str]()
        self._weights = {each.untyped_storage().data_ptr() for each in state.weights(next(iter(paths)))}
        self.folded: dict[str, str] = {}  # layers that the file has merged with the batch norm after them
        self._waiting: tuple[str, Value | None, Tensor | None] | None = None
        self._last: tuple[str, Tensor] | None = None
        self._norms: dict[str, str] = {}

    def run(self, call: Callable[[], object], folded: Mapping[str, str] | None = None) -> "Walk":
        self.folded = dict(folded or {})
        with ExitStack() as hooks:
            for module in (each for each in self._paths if not isinstance(each, torch.jit.ScriptModule)):
                hooks.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._leave))
            call()
        return self

    def foldable(self) -> dict[str, str]:
        return {} if self._values.has("BatchNormalization") else self._norms

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        path = self._paths[module]
        given = next((each for each in tensors_in([*args, *kwargs.values()]) if each.is_floating_point()), None)
        if isinstance(module, _BATCH_NORMS) and self._last and self._last[1] is given:
            self._norms[self._last[0]] = path
        if self._waiting and self.folded.get(self._waiting[0]) == path:
            self._stack.append(self._waiting)
            return
        start = None
        if given is not None and self._stack:
            start = self._match((path, self._counts[path], "input"), self._stack[-1][0], given, None, None)
        ids = next(iter(tensors_in(list(args))), None)
        self._stack.append((path, start, ids.clone() if ids is not None and not any(module.children()) else None))

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        path, (owner, start, given) = self._paths[module], self._stack.pop()
        found = tensors_in(list(output.values()) if isinstance(output, Mapping) else output)
        tensor = next((each for each in found if each.is_floating_point()), None)
        self._counts[path] += 1
        self._last = (
            (path, tensor) if tensor is not None and isinstance(module, nn.Linear | nn.modules.conv._ConvNd) else None
        )
        self._waiting = (owner, start, given) if path in self.folded else None
        if tensor is not None and not self._waiting:
            self._match((path, self._counts[path] - 1, "output"), owner, tensor, start, given)

    def _match(self, key: Key, owner: str, tensor: Tensor, after: Value | None, given: Tensor | None) -> Value | None:
        place = (tensor.data_ptr(), tensor.numel())
        if place in self._known and torch.equal(self._known[place][0], self._known[place][1]):
            return self._known[place][2]
        if not tensor.numel() or tensor.untyped_storage().data_ptr() in self._weights or key in self._banned:
            return None
        ours = tensor.detach().float().cpu()
        value, error, difference = self._counterpart(ours, key[0] if key[2] == "output" else "", after)
        self.points.append(Point(key, owner, error, value, given, difference))
        if value and self._follow:
            with suppress(RuntimeError):  # An expanded tensor cannot be written to.
                tensor.copy_(value.tensor.reshape(tensor.shape))
        self._known[place] = (tensor, tensor.clone(), value)
        return value

    def _counterpart(self, ours: Tensor, path: str, after: Value | None) -> tuple[Value | None, float, Tensor | None]:
        """The closest value. Failing that, one that has the module's name, or the same direction at another scale."""
        values = self._values
        alike, some, samples = values.like(ours.shape)
        chosen = [n for n, v in enumerate(alike) if not after or values.follows(v.node, after.node)]
        limit = 1e4 * (1 + float(ours.flatten()[some].nan_to_num(0, 0, 0).abs().median()))
        usable = ours.abs() < limit  # That leaves out NaN, and the scores that a mask hides.
        if self._real is not None and ours.dim() == 3 and ours.shape[:2] == self._real.shape:
            usable &= self._real[..., None]
        if not chosen or not (counted := usable.flatten()[some]).any():
            return None, 0.0, None
        options, mine, theirs = (
            [alike[n] for n in chosen],
            ours.flatten()[some].where(counted, 0),
            samples[chosen] * counted,
        )
        # These operators may include the ReLU that follows them.
        clipped = [values.nodes[v.node].op_type.startswith(("QLinear", "QGemm", "Fused")) for v in options]
        mine = mine.where(~(torch.tensor(clipped) & (theirs.amin(1) >= 0))[:, None], mine.relu())
        errors = (theirs - mine).norm(dim=1) / mine.norm(dim=1).clamp(min=1e-30)
        cosines = torch.cosine_similarity(theirs, mine, dim=1, eps=1e-30)
        words = path.replace(".", "/")
        named = [n for n, v in enumerate(options) if words and f"/{words}/" in f"/{v.name.replace('.', '/')}"]
        if errors.min() < _CLOSE:
            best = int(errors.argmin())
        elif cosines.max() > _ALIKE and not (named and cosines[named[-1]] > _ALIKE):
            best = int(errors.where(cosines > cosines.max() - 0.02, torch.inf).argmin())
        elif named:
            best = named[-1]
        else:
            return None, float(errors.min()), None
        exact = (ours.relu() if clipped[best] and theirs[best].min() >= 0 else ours).where(usable, 0)
        difference = (options[best].tensor.reshape(ours.shape).where(usable, 0) - exact).nan_to_num(1e9, 1e9, -1e9)
        return options[best], float(difference.norm() / exact.norm().clamp(min=1e-30)), difference
