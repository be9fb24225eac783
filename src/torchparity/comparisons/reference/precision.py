"""For a model whose floats are of several types: the coarsest that each output was computed with."""

from typing import Any

import torch

from torchparity.calls.flow import Flow, Labels, name_of, tensors_in
from torchparity.calls.observe import observe
from torchparity.calls.quantity import Quantity
from torchparity.models.inputs import Calls
from torchparity.models.loaded import LoadedModel

# These copy values and never round them.
_EXACT = frozenset(
    {"__get__", "__getitem__", "embedding", "index_select", "gather", "cat", "stack", "clone", "detach", "contiguous"}
    | {"view", "reshape", "flatten", "expand", "repeat", "squeeze", "unsqueeze", "transpose", "permute", "t", "narrow"}
)


def _coarsest(kinds: Labels | set[torch.dtype]) -> torch.dtype:
    return max(kinds, key=lambda kind: torch.finfo(kind).eps)


class _Rounding(Flow):
    """A value that is only stored in half precision, and is widened before any arithmetic, has lost nothing."""

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], labels: Labels) -> tuple[Any, Labels]:
        result, operands = func(*args, **kwargs), tensors_in([*args, *kwargs.values()])
        is_same = name_of(func) in ("to", "type_as", "half", "bfloat16") and result is args[0]
        computed = [] if name_of(func) in _EXACT or is_same else tensors_in(result)
        used = [*computed, *(t for t in operands if t.element_size() > 2)] if computed else []
        return result, labels | {t.dtype for t in used if t.is_floating_point() and t.element_size() > 1}


def of_quantities(loaded: LoadedModel, calls: Calls, names: list[Quantity]) -> dict[Quantity, torch.dtype]:
    """Gradients and side effects get the coarsest precision of any output."""
    is_opaque = any(isinstance(layer, torch.jit.ScriptModule) for layer in loaded.module.modules())
    if not loaded.is_mixed or is_opaque or loaded.generation:
        return dict.fromkeys(names, loaded.precision)
    observe(loaded.module, loaded, calls, monitor=(flow := _Rounding()))
    # An output that no float was computed for, such as an input that is passed on, is exact.
    found = {name: _coarsest(kinds | {torch.float64}) for name, kinds in flow.outputs.items()}
    others = _coarsest({*found.values(), torch.float32})
    return {name: found.get(name, others) for name in names}
