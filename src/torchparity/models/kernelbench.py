"""``kernelbench:FILE``: a problem in KernelBench's form, with ``Model``, ``get_inputs`` and ``get_init_inputs``."""

from dataclasses import replace
from typing import Any

from torchparity.hardware import devices
from torchparity.models import names
from torchparity.models.built import MORE_INPUTS, Built
from torchparity.models.loaded import as_target
from torchparity.models.target import Target


def build(name: names.Name, seed: int) -> Built:
    model, get_inputs, get_init_inputs = (names.resolve(replace(name, member=each)) for each in names.KERNELBENCH)

    def construct(kind: type) -> Any:
        """The arguments are made anew for each class, since one may keep or change them."""
        devices.seed(seed)
        arguments = get_init_inputs()
        devices.seed(seed)
        return kind(*arguments)

    module = construct(model)
    example, *more = (tuple(get_inputs()) for _ in range(1 + MORE_INPUTS))
    return Built(as_target(Target(module, example, more_inputs=more)), construct=construct)
