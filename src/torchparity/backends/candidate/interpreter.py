"""Running Triton kernels on the CPU, in Triton's own interpreter.

``TRITON_INTERPRET`` would come too late for the kernels that are defined already, such as ``tl.sum``.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import ml_dtypes
import numpy as np
import scipy.special
import triton.language as tl
from triton import knobs
from triton.language import extra
from triton.language.extra import libdevice
from triton.runtime import JITFunction, interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, ReduceOps, TensorHandle

from torchparity.backends.candidate import kernel_memory
from torchparity.backends.protocol import OutOfBounds
from torchparity.calls.flow import tensors_in

_INTERPRETED = "its Triton kernels ran in Triton's interpreter, on the CPU"
# The interpreter has no libdevice. Its fast approximations are left out, since an exact function would flatter them.
_AS_IN_NUMPY = "exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan sinh cosh tanh floor ceil trunc rint"
_LIBDEVICE: dict[str, Callable[..., Any]] = {name: getattr(np, name) for name in _AS_IN_NUMPY.split()}
_LIBDEVICE |= {"pow": np.power, "abs": np.abs, "rsqrt": lambda x: 1 / np.sqrt(x), "atan": np.arctan}
_LIBDEVICE |= {"erf": scipy.special.erf, "erfc": scipy.special.erfc}


def _elementwise(function: Callable[..., Any], *operands: Any) -> Any:
    arrays = [each.handle.data if isinstance(each, tl.tensor) else getattr(each, "value", each) for each in operands]
    like = max((each for each in operands if isinstance(each, tl.tensor)), key=lambda each: each.handle.data.size)
    if like.dtype not in (tl.float32, tl.float64):
        raise TypeError(f"libdevice takes float32 or float64, not {like.dtype}")
    return tl.tensor(TensorHandle(function(*arrays).astype(like.handle.data.dtype), like.dtype), like.type)


def _memory_of(arguments: list[Any]) -> list[tuple[int, int]] | None:
    """The addresses that a kernel may use. None if it may get further ones in a tensor or as a number."""
    tensors = tensors_in([getattr(each, "base", each) for each in arguments])  # A descriptor has a base.
    if kernel_memory.may_hold_addresses(arguments):
        return None
    storages = [tensor.untyped_storage() for tensor in tensors]
    return [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]


@contextmanager
def _within(memory: list[tuple[int, int]] | None, kernel: str) -> Iterator[None]:
    """The interpreter follows any pointer, so a missing mask would spoil the check's own memory, or go unseen."""
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def check(verb: str, pointers: Any, mask: Any) -> None:
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        for start, end in memory or ():
            addresses = addresses[(addresses < start) | (addresses >= end)]
        if memory and addresses.size:
            raise OutOfBounds(f"the Triton kernel {kernel} {verb} {addresses.size} values outside its tensors")

    def checked_load(builder: Any, pointers: Any, mask: Any, *more: Any, **named: Any) -> Any:
        check("reads", pointers, mask)
        return load(builder, pointers, mask, *more, **named)

    def checked_store(builder: Any, pointers: Any, value: Any, mask: Any, *more: Any, **named: Any) -> Any:
        check("writes", pointers, mask)
        return store(builder, pointers, value, mask, *more, **named)

    with mock.patch.multiple(InterpreterBuilder, create_masked_load=checked_load, create_masked_store=checked_store):
        yield


def _with_bfloat16(stack: ExitStack) -> None:
    """The interpreter holds bfloat16 as integers and computes with those, and its cast cuts off where a GPU rounds."""
    numpy_dtype, memory = interpreter._get_np_dtype, interpreter._interpreter
    load, store = memory.load, memory.store

    def with_bfloat16(kind: Any) -> np.dtype[Any]:
        return np.dtype(ml_dtypes.bfloat16) if kind.scalar == tl.bfloat16 else numpy_dtype(kind)

    def bits(values: Any) -> Any:
        return values.view(np.uint16) if values.dtype == ml_dtypes.bfloat16 else values

    def load_bits(pointers: Any, mask: Any, other: Any, kind: Any) -> Any:
        return load(pointers, mask, bits(other), bits(np.empty(0, kind)).dtype).view(kind)

    def store_bits(pointers: Any, values: Any, mask: Any) -> Any:
        return store(pointers, bits(values), mask)

    def cast(builder: Any, source: Any, kind: Any) -> Any:
        return TensorHandle(source.data.astype(with_bfloat16(kind)), kind.scalar)

    def add_up(reduction: Any, terms: Any) -> Any:
        """In float32, as NumPy does for float16. Term by term, the error would be far above that of a GPU's tree."""
        values = terms.handle.data.astype(np.float32) if terms.dtype == tl.bfloat16 else terms.handle.data
        return reduction.to_tensor(np.sum(values, axis=reduction.axis, keepdims=reduction.keep_dims), terms.dtype)

    stack.enter_context(mock.patch.object(interpreter, "_get_np_dtype", with_bfloat16))
    stack.enter_context(mock.patch.object(InterpreterBuilder, "cast_impl", cast))
    stack.enter_context(mock.patch.multiple(memory, load=load_bits, store=store_bits))
    stack.enter_context(mock.patch.object(ReduceOps, "sum", add_up))


def switch_on(stack: ExitStack, notes: dict[str, None]) -> None:
    """Until the stack is closed. ``notes`` gets what a reader must know, once a kernel has run."""
    interpret = InterpretedFunction.run

    def launch(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        notes[_INTERPRETED] = None
        memory = _memory_of([*args, *kwargs.values()])
        with _within(memory, kernel.fn.__name__), np.errstate(all="ignore"):  # A GPU does not warn of an overflow.
            return interpret(InterpretedFunction(kernel.fn), *args, **kwargs)

    def call(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        return InterpretedFunction(kernel.fn)(*args, **kwargs)

    stack.enter_context(knobs.runtime.scope())
    knobs.runtime.interpret = True
    stack.enter_context(mock.patch.multiple(JITFunction, run=launch, __call__=call))
    stack.enter_context(mock.patch.object(InterpretedFunction, "run", launch))
    _with_bfloat16(stack)
    functions = {name: functools.partial(_elementwise, function) for name, function in _LIBDEVICE.items()}
    for module in (libdevice, getattr(extra, "cuda", extra).libdevice):  # Not every build has the second.
        stack.enter_context(mock.patch.dict(vars(module), functions))
