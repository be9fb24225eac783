"""The weights of a large model in temporary files, so that the harness never holds them in memory twice."""

from collections import defaultdict
from collections.abc import Iterable

import torch

from torchparity.calls import chunks
from torchparity.calls.operators import is_plain

LARGE_MODEL, _LARGE_STORAGE = 2**25, 2**16  # bytes
_PIECE = 2**22  # bytes


def large_storages(tensors: Iterable[torch.Tensor]) -> dict[torch.UntypedStorage, list[torch.Tensor]]:
    """Each with the tensors that lie in it. There are none in a small model, or on an accelerator."""
    found = defaultdict(list)
    for tensor in tensors:
        if is_plain(tensor) and tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg()):
            storage = tensor.untyped_storage()
            if storage.nbytes() >= _LARGE_STORAGE and not chunks.is_in_a_users_file(storage):
                found[storage].append(tensor)
    return found if sum(storage.nbytes() for storage in found) >= LARGE_MODEL else {}


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Saved:
    """What a storage held at one time."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        values = _bytes_of(storage)
        self._bytes = chunks.copied_to_file(values) if len(values) >= _LARGE_STORAGE else values.clone()

    def matches(self, storage: torch.UntypedStorage) -> bool:
        if storage.nbytes() != len(self._bytes):
            return False
        word = torch.uint8 if len(self._bytes) % 8 or storage.data_ptr() % 8 else torch.int64  # Wide words are faster.
        for now, saved in zip(_bytes_of(storage).split(_PIECE), self._bytes.split(_PIECE), strict=True):
            is_same = not len(now) or torch.equal(now.view(word), saved.view(word))
            chunks.release(saved)
            if not is_same:
                return False
        return True

    def write_to(self, storage: torch.UntypedStorage) -> None:
        if storage.nbytes() != len(self._bytes):
            storage.resize_(len(self._bytes))
        for now, saved in zip(_bytes_of(storage).split(_PIECE), self._bytes.split(_PIECE), strict=True):
            now.copy_(saved)
            chunks.release(saved)


class InFiles:
    """Weights that were moved to files. They work as before, and the system reads them in whenever it has room."""

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        storages = large_storages(weights)
        self.bytes = sum(storage.nbytes() for storage in storages)
        self._groups = list(storages.values())
        del storages  # Each one is freed as soon as its tensors have left it.
        for group in self._groups:
            _move(group, chunks.copied_to_file(_bytes_of(group[0].untyped_storage())))

    def bring_back(self) -> None:
        for group in self._groups:
            move_to_a_copy(group)
        self._groups, self.bytes = [], 0


def move_to_a_copy(tensors: list[torch.Tensor]) -> None:
    """Of the storage that they all lie in, so that they stay views of each other."""
    _move(tensors, _bytes_of(tensors[0].untyped_storage()).clone())


def _move(tensors: list[torch.Tensor], home: torch.Tensor) -> None:
    for tensor in tensors:
        moved = torch.empty(0, dtype=tensor.dtype, device=home.device)
        tensor.data = moved.set_(home.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
