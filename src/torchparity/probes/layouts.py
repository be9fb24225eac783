"""The same values with other strides. Each layout costs a compiler a new graph, so all inputs change at once."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch

from torchparity.calls.observe import Observation
from torchparity.calls.quantity import Kind
from torchparity.calls.trial import Proposal
from torchparity.comparisons.reference import determinism
from torchparity.models.inputs import Calls, Inputs
from torchparity.probes.base import Probe, most_of
from torchparity.probes.values import edges

Layout = Callable[[torch.Tensor], torch.Tensor]
# A compiler builds so many more graphs for a model of up to so many operators.
_GRAPHS = ((4, 30), (2, 60), (1, 200))
_OFFSET = "at an offset in memory"  # It needs no new graph.
_NOT_TRIED = "other memory layouts were not tried, since each means compiling again; --search extreme tries them"


def _with_last(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    """With the elements along this dimension next to each other in memory."""
    return tensor.movedim(dim, -1).contiguous().movedim(-1, dim)


def _channels_last(tensor: torch.Tensor) -> torch.Tensor:
    """Inputs without channels are transposed beside those that have them."""
    return _with_last(tensor, 1) if tensor.dim() > 2 else _transposed(tensor)


def _transposed(tensor: torch.Tensor) -> torch.Tensor:
    """In three dimensions channels-last has swapped the last two, so this gives a single photo's order."""
    if tensor.dim() < 2:
        return tensor
    return _with_last(tensor, 0 if tensor.dim() == 3 else -2)


def _batch_second(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.transpose(0, 1).contiguous().transpose(0, 1) if tensor.dim() > 1 else tensor


def _sliced(tensor: torch.Tensor, step: int) -> torch.Tensor:
    if not tensor.dim():
        return tensor
    wider = tensor.new_zeros(*tensor.shape[:-1], step * tensor.shape[-1] + 1)
    return wider[..., 1::step].copy_(tensor)


def _at_an_offset(tensor: torch.Tensor) -> torch.Tensor:
    return _sliced(tensor.reshape(-1), 1).view(tensor.shape)


def _expanded(tensor: torch.Tensor) -> torch.Tensor:
    for dim, size in enumerate(tensor.shape):
        if size > 1:
            return tensor.narrow(dim, 0, 1).clone(memory_format=torch.contiguous_format).expand_as(tensor)
    return tensor


_LAYOUTS: dict[str, Layout] = {
    "channels-last": _channels_last,
    "contiguous": torch.Tensor.contiguous,
    _OFFSET: _at_an_offset,
    "sliced with a step of 2": functools.partial(_sliced, step=2),
    "expanded from one sample": _expanded,
    "transposed": _transposed,
    "sliced from wider rows": functools.partial(_sliced, step=1),
    "with the first two dimensions transposed": _batch_second,
}


def _strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """Those that matter, after the offset."""
    steps = (step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)
    return (int(tensor.storage_offset() > 0), *steps)


class Layouts(Probe):
    def budget(self) -> float:
        return 0.15

    def fewest(self) -> int:
        return len(_LAYOUTS) if self.reach.is_handwritten else int(self.loaded.weights == "user")

    def proposals(self) -> Iterator[Proposal]:
        inputs = self.profile.real_input or self.example
        tensors, graphs = edges.dense(inputs), self._affordable_graphs()
        if not graphs:
            self.notes.append(_NOT_TRIED)
            return
        tried = [[_strides(tensor) for tensor in tensors.values()]]
        for name, layout in _LAYOUTS.items():
            strides = [_strides(layout(tensor)) for tensor in tensors.values()]
            if strides in tried or (not graphs and name != _OFFSET):
                continue
            tried.append(strides)
            graphs -= name != _OFFSET
            if layout is _channels_last and all(tensor.dim() < 3 for tensor in tensors.values()):
                name, layout = "transposed", _transposed
            changed = [path for path, new, old in zip(tensors, strides, tried[0], strict=True) if new != old]
            make = functools.partial(self._laid_out, inputs, changed, layout)
            yield Proposal(f"inputs {name}", make, calls=2, is_real=self.loaded.data is not None, has_new_values=False)

    def _affordable_graphs(self) -> int:
        if not self.reach.recompiles or self.loaded.search == "extreme":
            return len(_LAYOUTS)
        operators = self.profile.watch.operators * (2 if self.loaded.training else 1)
        return next((graphs for graphs, most in _GRAPHS if operators <= most), 0)

    def _laid_out(self, inputs: Inputs, names: Sequence[str], layout: Layout) -> Inputs | None:
        def changed(chosen: Sequence[str], change: Layout) -> Inputs:
            return inputs.map(lambda name, tensor: change(tensor.detach()) if name in chosen else tensor)

        def is_accepted(chosen: Sequence[str]) -> bool:
            """A model that raises on other strides, or reads other values through them, is not meant for them."""
            other = self._outputs(changed(chosen, layout))
            usual = other and self._outputs(changed(chosen, lambda t: torch.empty_like(t).copy_(layout(t))))
            # Other strides choose other kernels, so only a plain difference counts.
            coarse = max(torch.float16, self.loaded.precision, key=lambda kind: torch.finfo(kind).eps)
            return other is not None and usual is not None and not determinism.difference(usual, other, coarse)

        accepted = most_of(names, is_accepted)
        return changed(accepted, layout) if accepted else None

    def _outputs(self, inputs: Inputs) -> Observation | None:
        seen, _ = self.reference.try_eager(Calls.single(inputs))
        if seen is None:
            return None
        return Observation({name: value for name, value in seen.values.items() if name.kind == Kind.OUTPUT})
