"""The models that ``bench_compare.py`` times, and the back end with the planted slow-down."""

import os
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchparity import Request
from torchparity.backends import registry

SLOW_DOWN = float(os.environ.get("SLOW_DOWN", "0"))


def convolutional() -> tuple[nn.Module, tuple[torch.Tensor]]:
    layers: list[nn.Module] = []
    for before, after in ((3, 32), (32, 64), (64, 128)):
        layers += [nn.Conv2d(before, after, 3, stride=2), nn.BatchNorm2d(after), nn.ReLU()]
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 100)]
    return nn.Sequential(*layers), (torch.randn(2, 3, 128, 128),)


def transformer() -> tuple[nn.Module, tuple[torch.Tensor]]:
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), (torch.randn(2, 64, 128),)


class Slowed:
    """``torchscript-onnx``, with every call drawn out by the share that the variable SLOW_DOWN gives."""

    def prepare(self, request: Request) -> Callable[..., Any]:
        call = registry.create("torchscript-onnx").prepare(request)

        def slowed(*args: Any, **kwargs: Any) -> Any:
            wall, processor = time.perf_counter(), time.process_time()
            output = call(*args, **kwargs)
            # Time spent waiting for a core is no part of the call: spinning for it too would plant more.
            took = min(time.perf_counter() - wall, time.process_time() - processor)
            end = time.thread_time() + took * SLOW_DOWN
            while time.thread_time() < end:
                pass
            return output

        return slowed
