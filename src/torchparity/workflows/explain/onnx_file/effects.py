"""What one layer's error in a file does to the model's outputs: eager runs with that error alone added."""

import itertools
import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from torchparity.calls import state
from torchparity.calls.flow import tensors_in
from torchparity.calls.quantity import OUTPUT
from torchparity.models import tree
from torchparity.workflows.explain.onnx_file.matching import Point


def is_unused(layer: nn.Module, call: Callable[[], Any], lacks: Collection[str]) -> bool:
    """Whether none of the outputs that a file has depends on this layer's output. An export leaves such a layer out."""

    def outputs() -> list[Tensor]:
        return tensors_in([leaf for path, leaf in tree.leaves(call(), OUTPUT).items() if path not in lacks])

    def spoiled(_: str, leaf: Any) -> Any:
        return leaf * math.nan if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf

    exact = outputs()
    with layer.register_forward_hook(lambda _, args, output: tree.rebuild(output, "", spoiled)), suppress(Exception):
        return all(state.identical(one, other) for one, other in zip(exact, outputs(), strict=True))
    return False


class Effects:
    """``real`` is the mask of positions that are no padding."""

    def __init__(self, call: Callable[[], Any], layers: Mapping[str, nn.Module], real: Tensor | None) -> None:
        self._call, self._layers, self._real = call, layers, real
        self._exact = self._outputs()

    def _outputs(self) -> dict[str, Tensor]:
        found = {}
        for path, leaf in tree.leaves(self._call(), "").items():
            if isinstance(leaf, Tensor) and leaf.is_floating_point():
                is_padded = self._real is not None and leaf.dim() == 3 and leaf.shape[:2] == self._real.shape
                found[path] = leaf.float().cpu()[self._real if is_padded else ...].nan_to_num(0, 0, 0)
        return found

    def of(self, point: Point) -> float:
        """As a share of the norm of each output. Where that cannot be measured, it is the layer's own error."""
        path, wanted, side = point.key
        module, calls = self._layers[path], itertools.count()

        def spoil(values: Any) -> None:
            if next(calls) == wanted:
                tensors = tensors_in(list(values.values()) if isinstance(values, Mapping) else values)
                tensor = next(each for each in tensors if each.is_floating_point())
                assert point.difference is not None
                tensor.add_(point.difference.to(tensor))

        if side == "output":
            hook = module.register_forward_hook(lambda _, args, output: spoil(output))
        else:
            hook = module.register_forward_pre_hook(lambda _, a, k: spoil([*a, *k.values()]), with_kwargs=True)
        with hook, suppress(RuntimeError):  # The tensor is an expanded one, or the error changes a shape.
            got = self._outputs()
            shares = ((got[name] - exact).norm() / exact.norm().clamp(min=1e-30) for name, exact in self._exact.items())
            if self._exact:
                return math.hypot(*map(float, shares))
        return point.error
