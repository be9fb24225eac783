"""``kernelbench:FILE``: a problem in KernelBench's form, with ``Model``, ``get_inputs`` and ``get_init_inputs``."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from torchparity.hardware import devices
from torchparity.models import conditioning, names
from torchparity.models.built import MORE_INPUTS, Built
from torchparity.models.loaded import as_target
from torchparity.models.target import Target

_NOTE = "weights and statistics that start as constants, such as a norm's, were given random values on both sides"
_SPREAD = 0.25

Constant = tuple[float, int, bool]  # a tensor's value, its number of elements, and whether it is a parameter


class _Draws:
    """Random values for a module's constants. With a new norm's ones and zeros, a kernel could leave them out.

    Tensors that start alike and come in the same order get the same values, whatever their names.
    """

    def __init__(self, most: Counter[Constant] | None = None) -> None:
        self._most = most  # A solution's further constants are its own.
        self.counts: Counter[Constant] = Counter()

    def give_to(self, module: Any) -> None:
        for tensor in conditioning.constants(module).values() if isinstance(module, nn.Module) else ():
            start = float(tensor.detach().flatten()[0])
            key = (start, tensor.numel(), isinstance(tensor, nn.Parameter))
            if self._most is not None and self.counts[key] >= self._most[key]:
                continue
            self.counts[key] += 1
            generator = torch.Generator().manual_seed(hash((*key, self.counts[key])) % 2**32)
            offsets = torch.empty(tensor.shape).uniform_(-_SPREAD, _SPREAD, generator=generator)
            tensor.detach().copy_(start + (start or 1) * offsets)


def build(name: names.Name, seed: int) -> Built:
    model, get_inputs, get_init_inputs = (names.resolve(replace(name, member=each)) for each in names.KERNELBENCH)

    def construct(kind: Callable[..., Any], draws: _Draws) -> Any:
        """The arguments are made anew for each class, since one may keep or change them."""
        devices.seed(seed)
        arguments = get_init_inputs()
        devices.seed(seed)
        # A layer gets its values as soon as it is added, since a solution may go on to fold it into another.
        with register_module_module_registration_hook(lambda parent, name, layer: draws.give_to(layer)):
            module = kind(*arguments)
        draws.give_to(module)
        return module

    draws = _Draws()
    module = construct(model, draws)
    example, *more = (tuple(get_inputs()) for _ in range(1 + MORE_INPUTS))
    return Built(
        as_target(Target(module, example, more_inputs=more)),
        construct=lambda kind: construct(kind, _Draws(draws.counts)),
        notes=[_NOTE] if draws.counts else [],
    )
