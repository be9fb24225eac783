"""Which dimension of each output is the batch, and which of its positions are padding.

Both are found by running the model, never from names. In doubt, a call is one example and all positions count.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torchparity.comparisons.metrics.pair import Pair
from torchparity.models.inputs import Inputs

Outputs = dict[str, Tensor]
_PLACE = 1  # the position at which a mask is tried, which has another before it and, mostly, after it
_ROUNDING, _REORDERED = 1e-5, 0.05


def rows_of(inputs: Inputs) -> int:
    return next((len(tensor) for tensor in inputs.tensors().values() if tensor.dim()), 1)


@dataclass(frozen=True)
class _Mask:
    hides: float  # the value that marks padding
    dims: dict[str, int]  # for each output that has the mask's positions, their dimension once the batch is the first


class Layout:
    def __init__(self, run: Callable[[Inputs], Outputs | None], *, is_known: bool = False) -> None:
        """``run`` is eager, and gives None for an input that it refuses. A known layout has the batch first."""
        self._run, self._is_known = run, is_known
        self._batch_dims: dict[str, int] | None = None
        self._masks: dict[str, _Mask | None] = {}  # by each input that has been tried as one

    def learn(self, inputs: Inputs, outputs: Outputs) -> None:
        """From one real input after another, since the first may have one row or no padding."""
        if self._is_known:
            return
        rows = rows_of(inputs)
        if self._batch_dims is None and rows > 1:
            self._batch_dims = self._find_batch_dims(inputs, outputs)
        for name, tensor in inputs.tensors().items():
            if name not in self._masks and tensor.dim() == 2 and len(tensor) == rows and tensor.shape[1] > _PLACE:
                values = tensor.unique().tolist()
                if len(values) == 2:
                    self._masks[name] = self._try_mask(inputs, name, *values)
                if len(values) == 2 and self._masks[name] is None:
                    self._masks[name] = self._try_mask(inputs, name, *reversed(values))

    def notes(self) -> list[str]:
        masks = ((name, mask) for name, mask in self._masks.items() if mask)
        return [f"positions where {name} is {mask.hides:g} were left out as padding" for name, mask in masks]

    def _find_batch_dims(self, inputs: Inputs, outputs: Outputs) -> dict[str, int]:
        """Moving the rows of the inputs moves an output along its batch dimension."""
        rows = rows_of(inputs)

        def rolled(_: str, tensor: Tensor) -> Tensor:
            return tensor.roll(1, tensor.shape.index(rows)) if rows in tensor.shape else tensor

        after = self._run(inputs.map(rolled)) or {}
        found: dict[str, int] = {}
        for path, before in outputs.items():
            if path not in after or after[path].shape != before.shape:
                continue
            change = _distance(after[path], before)
            for dim in (dim for dim, size in enumerate(before.shape) if size == rows):
                if _distance(after[path], before.roll(1, dim)) <= _REORDERED * change:
                    found.setdefault(path, dim)
        return found

    def _try_mask(self, inputs: Inputs, name: str, hides: float, shows: float) -> _Mask | None:
        """A change at a hidden position reaches no other position, and the same change at a visible one does."""
        mask = torch.full_like(inputs.tensors()[name], shows)
        hiding = mask.clone()
        hiding[:, _PLACE] = hides
        dims = self._reach(inputs, name, hiding)
        if not dims or None in dims.values():
            return None
        if None not in self._reach(inputs, name, mask).values():
            return None
        return _Mask(hides, {path: dim for path, dim in dims.items() if dim is not None})

    def _reach(self, inputs: Inputs, name: str, mask: Tensor) -> dict[str, int | None]:
        """The outputs that a change at one position changes, each with the dimension that confines it, if one does."""

        def changed(own: str, tensor: Tensor) -> Tensor:
            if own != name and tensor.shape[:2] == mask.shape:
                tensor = tensor.clone()
                tensor[:, _PLACE] = tensor[:, _PLACE - 1]
            return tensor

        masked = inputs.with_leaves({name: mask})
        before, after = self._run(masked), self._run(masked.substitute(changed))
        if (
            not before
            or not after
            or any(path not in after or after[path].shape != before[path].shape for path in before)
        ):
            return {}
        found: dict[str, int | None] = {}
        for path, ours in before.items():
            if ours.numel():
                ours, theirs = (side.nan_to_num(0, 0, 0) for side in (ours, after[path]))
                moved = (ours - theirs).abs() > _ROUNDING * ours.abs().float().mean()
                if moved.any():
                    found[path] = self._confining_dim(path, moved, mask)
        return found

    def _confining_dim(self, path: str, moved: Tensor, mask: Tensor) -> int | None:
        batch_dim = self._batch_dim(path, moved, len(mask))
        if batch_dim is None:
            return None
        moved = moved.movedim(batch_dim, 0)
        for dim in range(1, moved.dim()):
            if moved.shape[dim] == mask.shape[1] and moved.select(dim, _PLACE).count_nonzero() == moved.count_nonzero():
                return dim
        return None

    def _batch_dim(self, path: str, output: Tensor, rows: int) -> int | None:
        dim = 0 if self._batch_dims is None else self._batch_dims.get(path)
        return dim if dim is not None and output.shape[dim : dim + 1] == (rows,) else None

    def pair(self, path: str, eager: Tensor, got: Tensor, inputs: Inputs, count: int) -> Pair:
        """``count`` leaves out the rows that only fill a batch of fixed size."""
        rows = rows_of(inputs)
        batch_dim = self._batch_dim(path, eager, rows)
        is_image = eager.dim() == 4 and not batch_dim  # Its channels come first.
        if batch_dim is None:
            eager, got = eager[None], got[None]
        else:
            eager, got = (side.movedim(batch_dim, 0)[:count] for side in (eager, got))
        if eager.dim() == 1:
            eager, got = eager[:, None], got[:, None]
        real = torch.ones([len(eager)] + [1] * (eager.dim() - 1), dtype=torch.bool)
        for name, mask in self._masks.items():
            given = inputs.tensors().get(name)
            if mask is None or given is None or path not in mask.dims or batch_dim is None:
                continue
            if given.shape == (rows, eager.shape[mask.dims[path]]):
                shown = given[:count].cpu() != mask.hides
                shown |= ~shown.any(1, keepdim=True)
                real = real & shown.view(
                    len(eager), *(-1 if d == mask.dims[path] else 1 for d in range(1, eager.dim()))
                )
                is_image = False
        return Pair(eager, got, real, -3 if is_image else -1, has_rows=batch_dim is not None)


def _distance(one: Tensor, other: Tensor) -> float:
    return float(torch.linalg.vector_norm((one - other).float().nan_to_num(0, 0, 0)))
