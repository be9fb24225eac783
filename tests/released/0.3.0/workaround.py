"""In pool, replace scatter_reduce with a scattered sum, divided by a scattered count.

    import workaround
    workaround.rewrite(model)  # before you export or compile it

With it, check/graph_network.py:build/dynamo-onnx/accuracy/inference/float32/cpu passed its check against the
original model. A call takes 0.0764 ms, and took 0.0634 ms without it. The export has 17.4 kB, and had 12.5
kB.
"""


import functools
import inspect
import types
from typing import Any

import torch


def replace_calls(module: Any, functions: Any, replacement: Any) -> None:
    """While the module runs, its calls of these functions of torch go to the replacement."""

    class Replacing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
            if getattr(func, "__name__", "") in functions:
                return replacement(func, *args, **(kwargs or {}))
            return func(*args, **(kwargs or {}))

    original = unbound_forward(module)

    @functools.wraps(original)
    def forward(*args: Any, **kwargs: Any) -> Any:
        with Replacing():
            return original(*args, **kwargs)

    module.forward = types.MethodType(forward, module)


def scatter_mean(func: Any, x: Any, dim: int, index: Any, src: Any, reduce: str, *, include_self: bool = True) -> Any:
    """A scattered sum, divided by a scattered count."""
    if reduce != "mean" or not x.is_floating_point():
        return func(x, dim, index, src, reduce, include_self=include_self)
    count = torch.zeros_like(x).scatter_add(dim, index, torch.ones_like(src))
    total = torch.zeros_like(x).scatter_add(dim, index, src)
    result = (total + x) / (count + 1) if include_self else torch.where(count > 0, total / count.clamp(min=1), x)
    return x.copy_(result) if func.__name__.endswith("_") else result


def unbound_forward(module: Any) -> Any:
    """As a function that takes the module, so that a deep copy of the model runs on its own weights."""
    forward = module.forward
    if getattr(forward, "__self__", None) is module:
        return forward.__func__

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    signature = inspect.signature(forward)
    first = inspect.Parameter("_module", inspect.Parameter.POSITIONAL_ONLY)
    vars(call)["__signature__"] = signature.replace(parameters=[first, *signature.parameters.values()])
    return call


def rewrite(model, modules=['pool']):
    """Edit the model in place. Its weights and their names stay as they are."""
    for module in map(model.get_submodule, modules):
        replace_calls(module, ['scatter_reduce'], scatter_mean)
    return model


# For `torchparity check --workaround`.
FORMAT = 1
SETTINGS = {}


if __name__ == "__main__":
    import runpy
    from pathlib import Path

    test = Path(__file__).with_name("workaround_test.py")
    if not test.exists():
        raise SystemExit(f"There is no {test.name} to run. Use this file as follows.\n\n{__doc__}")
    runpy.run_path(str(test), run_name="__main__")
