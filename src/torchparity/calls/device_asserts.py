"""Keeping a generated input from ending the process on a GPU.

An index or a probability out of range is an ordinary error on the CPU, and the search drops that input. On a GPU it
is an assertion in the kernel, after which the process cannot use the device again.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch

from torchparity.calls.flow import name_of
from torchparity.calls.operators import Arguments, OperatorMonitor

# Of their first argument only the shape matters, and it may be a large table.
_LOOKUPS = {"embedding", "_embedding_bag", "_embedding_bag_forward_only", "gather", "index", "index_select", "take"}
ASSERTING = _LOOKUPS | {
    "_assert_async", "_index_put_impl", "bernoulli", "binary_cross_entropy", "embedding_renorm", "index_add",
    "index_copy", "index_fill", "index_put", "index_reduce", "masked_scatter", "max_unpool2d", "max_unpool3d",
    "multi_margin_loss", "multilabel_margin_loss_forward", "multinomial", "nll_loss2d_forward", "nll_loss_forward",
    "poisson", "put", "repeat_interleave", "scatter", "scatter_add", "scatter_reduce", "segment_reduce",
}  # fmt: skip


def as_errors(device: torch.device) -> AbstractContextManager[Any]:
    """Inside, each of torch's operators that asserts on its values is tried on the CPU first."""
    return nullcontext() if device.type == "cpu" else _OnTheCpuFirst().watching()


class _OnTheCpuFirst(OperatorMonitor):
    def call(self, func: Callable[..., Any], args: Arguments, kwargs: dict[str, Any]) -> Any:
        name = name_of(func)
        if name in ASSERTING:
            first = torch.zeros((), dtype=args[0].dtype).expand(args[0].shape) if name in _LOOKUPS else _copy(args[0])
            # The CPU may lack a kernel for the dtype. Its draws must not count as the model's.
            with suppress(NotImplementedError), torch.random.fork_rng(devices=[]):
                func(first, *map(_copy, args[1:]), **{key: _copy(value) for key, value in kwargs.items()})
        return func(*args, **kwargs)


def _copy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to("cpu", copy=True)
    if isinstance(value, list | tuple):
        return [_copy(item) for item in value]
    return None if isinstance(value, torch.Generator) else value
