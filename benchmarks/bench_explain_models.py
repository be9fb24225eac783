"""Targets for the benchmarks of ``explain``: models in which one known layer is wrong.

Each file of tests/faults is a target here under its own name, as ``bench_explain_models.py:amax_drops_nan``.
"""

import functools
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

FAULTS = Path(__file__).parents[1] / "tests" / "faults"
WIDTH, DEPTH, PLACE = 16, 12, 7
Built = tuple[nn.Module, tuple[torch.Tensor, ...]]


class Block(nn.Module):
    def __init__(self, layer: nn.Module | None) -> None:
        super().__init__()
        self.norm, self.linear, self.layer = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), layer

    def forward(self, hidden: torch.Tensor, extras: tuple[torch.Tensor, ...]) -> torch.Tensor:
        hidden = hidden + self.linear(self.norm(hidden)).tanh()
        if self.layer is None:
            return hidden
        # The layer gets its own example, but as the result of earlier layers, and every later one inherits its error.
        zero = hidden.mean() * 0
        values = self.layer(*(extra + zero.to(extra.dtype) for extra in extras)).float()
        values = torch.where(values.isnan(), 3.0, values).clamp(-50, 50).flatten()  # OpenVINO has no nan_to_num.
        return hidden + (values * torch.arange(values.shape[0]).float().cos()).sum().sin()


class Deep(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(layer if index == PLACE else None) for index in range(DEPTH))
        self.head = nn.Linear(WIDTH, 8)

    def forward(self, hidden: torch.Tensor, *extras: torch.Tensor) -> torch.Tensor:
        for block in self.blocks:
            hidden = block(hidden, extras)
        logits: torch.Tensor = self.head(hidden)
        return logits


def deep(name: str) -> Built:
    spec = importlib.util.spec_from_file_location(name, FAULTS / f"{name}.py")
    assert spec and spec.loader
    sys.modules[name] = home = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(home)
    layer, extras = home.build()
    return Deep(layer), (torch.randn(len(extras[0]), WIDTH), *extras)


def resnet50() -> Built:
    """Both exporters ignore ``divisor_override``."""
    import torchvision

    model = torchvision.models.resnet50()
    block = model.layer3[2]
    block.conv2 = nn.Sequential(block.conv2, nn.AvgPool2d(3, stride=1, padding=1, divisor_override=8))
    return model, (torch.randn(1, 3, 224, 224),)


def unet() -> Any:
    """Traced at 8 by 8, it loses the branch that it has for sizes which its upsampling does not reach."""
    from diffusers import UNet2DConditionModel

    from torchparity import Axis, Target

    model: Any = UNet2DConditionModel(
        block_out_channels=(8, 16),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=8,
        attention_head_dim=2,
        norm_num_groups=4,
    )
    axes = [Axis(name, {"sample": dim}, min=4, max=16) for name, dim in (("height", 2), ("width", 3))]
    return Target(model, (torch.randn(1, 4, 8, 8), torch.tensor([3.0]), torch.randn(1, 5, 8)), dynamic_axes=axes)


def __getattr__(name: str) -> Callable[[], Any]:
    if not (FAULTS / f"{name}.py").is_file():
        raise AttributeError(name)
    return functools.partial(deep, name)
