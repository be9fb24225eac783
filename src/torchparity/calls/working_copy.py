"""A module as a back end has edited it, beside the module as it was."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from torchparity.calls import weight_files
from torchparity.calls.operators import is_plain
from torchparity.calls.state import Snapshot

_EAGER, _BACK_END = "eager", "back end"


class WorkingCopy:
    """Outside ``applied``, the module is as it was and eager can run.

    The edits are made on the module itself, for the reasons that ``state.swapped`` gives, but never reach eager's
    weights. Small weights are copied. The two sides take turns in the memory of large ones.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._edited: Snapshot | None = None
        self._shared: list[_SharedStorage] = []

    @contextmanager
    def applied(self) -> Iterator[None]:
        original = Snapshot(self._module, structure=True, layers=self._edited.layers if self._edited else ())
        if self._edited:
            self._edited.restore()
        else:
            self._separate(original.tensors())
        try:
            self._hand_to(_BACK_END)
            yield
        finally:
            self._edited = Snapshot(self._module, structure=True, layers=original.layers)
            self._hand_to(_EAGER)
            original.restore()

    def _separate(self, tensors: list[torch.Tensor]) -> None:
        large = weight_files.large_storages(tensors)
        self._shared = [_SharedStorage(storage) for storage in large]
        staying = {id(tensor) for group in large.values() for tensor in group}
        groups = defaultdict(list)
        for tensor in (tensor for tensor in tensors if id(tensor) not in staying):
            is_movable = is_plain(tensor) and not (tensor.is_conj() or tensor.is_neg())
            groups[tensor.untyped_storage() if is_movable else id(tensor)].append(tensor)
        for group in groups.values():
            if len(group) > 1:
                weight_files.move_to_a_copy(group)
            else:
                group[0].data = group[0].data.clone()

    def _hand_to(self, side: str) -> None:
        for storage in self._shared:
            storage.hand_to(side)


class _SharedStorage:
    """Each side finds the bytes that it left there, whatever the other has written since, and by whatever means."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage, self._holder = storage, _EAGER
        self._saved = dict.fromkeys((_EAGER, _BACK_END), weight_files.Saved(storage))

    def hand_to(self, side: str) -> None:
        if not self._saved[self._holder].matches(self._storage):
            self._saved[self._holder] = weight_files.Saved(self._storage)
        if self._saved[side] is not self._saved[self._holder]:
            self._saved[side].write_to(self._storage)
        self._holder = side
