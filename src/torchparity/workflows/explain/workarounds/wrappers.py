"""Ways to run any operator or module differently. Each is copied into ``workaround.py``, as a decomposition is."""

import functools
import inspect
import types
from typing import Any

import torch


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


def widened(narrow: torch.dtype, wide: torch.dtype, result: torch.dtype) -> Any:
    """Calls on tensors of the narrow dtype compute in the wide one."""

    def is_narrow(value: Any) -> bool:
        return torch.is_tensor(value) and value.dtype == narrow

    def narrowed(value: Any) -> Any:
        if not (torch.is_tensor(value) and value.dtype == wide):
            return value
        if result in (torch.uint8, torch.int8, torch.int16):  # Eager wraps around, where a cast may saturate.
            least, count = torch.iinfo(result).min, 2 ** torch.iinfo(result).bits
            value = (value - least) % count + least
        return value.to(result)

    def call(func: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(map(is_narrow, args)):
            return func(*args, **kwargs)
        kwargs = {name: value.to(wide) if is_narrow(value) else value for name, value in kwargs.items()}
        answer = func(*(value.to(wide) if is_narrow(value) else value for value in args), **kwargs)
        return type(answer)([narrowed(each) for each in answer]) if isinstance(answer, tuple) else narrowed(answer)

    return call


def on_copies(func: Any, *args: Any, **kwargs: Any) -> Any:
    """An export drops a call of contiguous() that did nothing on the example, but it keeps a copy."""
    copies = [x.clone(memory_format=torch.contiguous_format) if torch.is_tensor(x) else x for x in args]
    return func(*copies, **kwargs)


def decomposed(operator: Any) -> Any:
    """By torch's own table, which is private."""
    from torch._decomp import decomposition_table

    return lambda func, *args, **kwargs: decomposition_table[operator](*args, **kwargs)


def in_eager() -> Any:
    """The compiled graph ends before the call, and a new one begins after it."""
    return torch.compiler.disable(lambda func, *args, **kwargs: func(*args, **kwargs))


def leave_uncompiled(module: Any) -> None:
    module.forward = types.MethodType(torch.compiler.disable(unbound_forward(module)), module)


def trace_len(module: Any) -> None:
    """In the module's forward, len(x) stands for x.shape[0], which the tracer follows."""

    def length(value: Any) -> Any:
        return value.shape[0] if torch.is_tensor(value) else len(value)

    old = type(module).forward
    new = types.FunctionType(old.__code__, old.__globals__ | {"len": length}, None, old.__defaults__, old.__closure__)
    new.__kwdefaults__ = old.__kwdefaults__
    module.forward = types.MethodType(new, module)


def zero_padding(encoder: Any) -> None:
    """Eager's fast path leaves zeros at the padded positions, before the last norm."""
    original = unbound_forward(encoder)

    @functools.wraps(original)
    def forward(self: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, **more: Any) -> Any:
        result = original(self, src, mask, src_key_padding_mask, **more)
        if src_key_padding_mask is None or mask is not None or self.training:
            return result
        zeros = result.new_zeros(result.shape[-1])
        return torch.where(src_key_padding_mask.bool()[..., None], self.norm(zeros) if self.norm else zeros, result)

    encoder.forward = types.MethodType(forward, encoder)
