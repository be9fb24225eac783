"""Dynamic axes from the sizes that calls had."""

import re
from collections import defaultdict
from collections.abc import Sequence

from torchparity.models import dynamic, tree
from torchparity.models.axis import Axis
from torchparity.models.inputs import Inputs
from torchparity.models.recording.call import Call, Dimension


def infer(example: Inputs, calls: Sequence[Call]) -> list[Axis]:
    """Among the calls are those with the least and the greatest size of each dimension."""
    equal: dict[tuple[int, ...], list[Dimension]] = defaultdict(list)  # by their sizes in all the calls
    for path, tensor in example.tensors().items():
        for dim in range(tensor.dim()):
            sizes = tuple(call.sizes[path, dim] for call in calls)
            if len(set(sizes)) > 1:
                equal[sizes].append((path, dim))
    groups: dict[tuple[int, ...], list[Dimension]] = {}
    for sizes, members in sorted(equal.items(), key=lambda item: -len(item[1])):
        partners = (other for other in groups if _keep_their_distance(sizes, other) and _apart(members, groups[other]))
        groups.setdefault(next(partners, sizes), []).extend(members)
    order = list(example.tensors())
    first = next((path for path, tensor in example.tensors().items() if tensor.dim()), "")
    axes: list[Axis] = []
    for sizes, members in sorted(groups.items(), key=lambda item: (order.index(item[1][0][0]), item[1][0][1])):
        dims = _by_argument(example, members)
        name = dynamic.BATCH if (first, 0) in members else _name(next(iter(dims)), members[0][1], axes)
        axes.append(Axis(name, dims, min=min(sizes), max=max(sizes)))
    return axes


def _keep_their_distance(sizes: Sequence[int], others: Sequence[int]) -> bool:
    """As a mask that is always one longer than a cache."""
    return len({size - other for size, other in zip(sizes, others, strict=True)}) == 1


def _apart(members: Sequence[Dimension], others: Sequence[Dimension]) -> bool:
    """If a batch and a length change by the same amount, that is chance."""
    return {path for path, _ in members}.isdisjoint(path for path, _ in others)


def _by_argument(example: Inputs, members: Sequence[Dimension]) -> dict[str, int | tuple[int, ...]]:
    """A container takes the place of its tensors where it can. The first entry gives the axis its size."""
    own: dict[str, tuple[int, ...]] = {}
    for path, dim in members:
        own[path] = (*own.get(path, ()), dim)
    tensors, shorter = example.tensors(), dict[str, str]()
    for name, value in example.by_name().items():
        for prefix, node, _ in tree.walk(value, name):
            inside = [path for path in tree.leaves(node, prefix) if path in tensors]
            if len(inside) > 1 and len({own.get(path) for path in inside}) == 1:
                shorter = dict.fromkeys(inside, prefix) | shorter
    dims: dict[str, int | tuple[int, ...]] = {}
    for path, found in own.items():
        key = shorter.get(path, path)
        if not dims and example.under(key)[0] != path:
            key = path
        dims[key] = found if len(found) > 1 else found[0]
    return dims


def _name(path: str, dim: int, earlier: Sequence[Axis]) -> str:
    """Exporters want an identifier."""
    name = re.sub(r"\W+", "_", f"{path}_dim{dim}", flags=re.ASCII).strip("_")
    while any(axis.name == name for axis in earlier):
        name += "_"
    return name
