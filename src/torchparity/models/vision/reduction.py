"""Makes an image model shallower, for ``--reduced``."""

import copy
import re
from collections import defaultdict

import torch
from torch import nn

_Repeats = dict[str, list[int]]  # the name of a container of blocks, and the positions to remove from it


def drop_repeats(module: nn.Module, image_shape: tuple[int, ...]) -> None:
    """In every run of identical blocks, keep the first two.

    Some models need every block of a run, such as those that concatenate the blocks' outputs. Those runs stay whole.
    """
    repeats = _find_repeats(module)
    empty = copy.deepcopy(module).to("meta").eval()
    # A model whose shapes depend on its data does not run without data, so nothing can be learnt about it here.
    if repeats and not _runs(empty, repeats, image_shape) and _runs(empty, {}, image_shape):
        alike: dict[str, _Repeats] = defaultdict(dict)
        for name, positions in repeats.items():
            alike[re.sub(r"\d", "", name)][name] = positions
        repeats = {}
        for group in alike.values():
            if _runs(empty, repeats | group, image_shape):
                repeats |= group
    _remove(module, repeats)


def _find_repeats(module: nn.Module) -> _Repeats:
    repeats: _Repeats = defaultdict(list)
    for name, stack in module.named_modules():
        if isinstance(stack, nn.Sequential | nn.ModuleList):
            looks = [repr(block) for block in stack]
            for index in range(2, len(looks)):
                if looks[index] == looks[index - 1] == looks[index - 2]:
                    repeats[name].append(index)
    return repeats


def _remove(module: nn.Module, repeats: _Repeats) -> None:
    for name, stack in list(module.named_modules()):
        if isinstance(stack, nn.Sequential | nn.ModuleList):
            for index in reversed(repeats.get(name, [])):
                del stack[index]


def _runs(empty: nn.Module, without: _Repeats, image_shape: tuple[int, ...]) -> bool:
    _remove(trial := copy.deepcopy(empty), without)
    try:
        with torch.no_grad(), torch.device("meta"):
            trial(torch.empty(1, *image_shape))
    except Exception:
        return False
    return True
