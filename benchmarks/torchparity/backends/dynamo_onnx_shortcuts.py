"""Work that the dynamo exporter repeats for every export, done once. None of it changes a graph.

Each shortcut patches a private API of torch, and only in torchparity's own processes. Where that API has moved,
exports are only slower.
"""

import copy
import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from unittest import mock

import torch

from torchparity import devices, private_api
from torchparity.errors import UsageError

_ALWAYS_THERE = ("aten::", "prims::", "_operator::", "math::")


@functools.cache
def install() -> None:
    for shortcut in (_reuse_registry, _speed_up_decomposition):
        with suppress(ImportError, AttributeError):
            shortcut()


def warm_up() -> None:
    """Pay, before workers are forked, what each one's first export would pay: it imports 400 modules on its way."""
    install()
    if not devices.has_accelerators():
        # An export defines these operators only after it has built its table, which every worker would then rebuild.
        with suppress(UsageError):
            private_api.get("torch.ao.quantization.fx._decomposed:")
        torch.onnx.export(torch.nn.ReLU().eval(), (torch.ones(2),), dynamo=True, verbose=False)


def _reuse_registry() -> None:
    """Build the exporter's table of operators once, where it would be rebuilt for every export.

    That is most of the time that a small model's export takes.
    """
    import onnxscript.function_libs.torch_lib.ops  # noqa: F401 (fills default_registry)
    from onnxscript.function_libs.torch_lib.registration import default_registry
    from torch.onnx._constants import ONNX_DEFAULT_OPSET
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    build = ONNXRegistry.from_torchlib

    @functools.cache
    def built(opset_version: int, _translations: tuple[Any, ...]) -> ONNXRegistry:
        return build(opset_version=opset_version)

    def reuse(opset_version: int = ONNX_DEFAULT_OPSET) -> ONNXRegistry:
        # The table has to be built anew once a model's own file has registered translations, or has imported a library
        # such as torchvision: a translation enters the table only if its operator exists.
        translations = tuple(id(function) for _, entry in default_registry.items() for function in entry.overloads)
        others = (name.partition("::") for name, _ in default_registry.items() if not name.startswith(_ALWAYS_THERE))
        operators = tuple(hasattr(getattr(torch.ops, space), name.partition(".")[0]) for space, _, name in others)
        registry = copy.copy(built(opset_version, translations + operators))
        registry.functions = {operator: list(options) for operator, options in registry.functions.items()}
        return registry

    ONNXRegistry.from_torchlib = staticmethod(reuse)  # type: ignore[method-assign]


def _speed_up_decomposition() -> None:
    """To decompose any graph, torch lists all composite operators 60 times, and registers 11,000 kernels for them."""
    from torch._export import utils
    from torch._ops import DispatchKey, OperatorBase
    from torch.onnx._internal.exporter import _fx_passes

    decompose, materialize = _fx_passes.decompose_with_registry, utils._materialize_cpp_cia_ops
    py_impl, composite = OperatorBase.py_impl, DispatchKey.CompositeImplicitAutograd

    def register(operator: OperatorBase, key: DispatchKey, kernel: Callable[..., Any]) -> Callable[..., Any]:
        dict.__setitem__(operator.py_kernels, key, kernel)
        operator._dispatch_cache.clear()
        return kernel

    def quick_py_impl(operator: OperatorBase, key: Any) -> Any:
        is_plain = type(key) is DispatchKey and key != composite and key not in operator.py_kernels
        return functools.partial(register, operator, key) if is_plain else py_impl(operator, key)

    def decompose_quickly(*args: Any, **kwargs: Any) -> Any:
        # The model has been captured by now, so none of its code can define another operator.
        with (
            mock.patch.object(utils, "_materialize_cpp_cia_ops", functools.cache(materialize)),
            mock.patch.object(OperatorBase, "py_impl", quick_py_impl),
        ):
            return decompose(*args, **kwargs)

    _fx_passes.decompose_with_registry = decompose_quickly
