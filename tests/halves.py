"""Small models that are sound in float16 or overflow it, and float16 files of them as users make those."""

import onnxruntime.transformers.float16
import torch
from torch import nn

import onnx
from torchparity.backends import registry


class RmsNorm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-3)


class NaiveSoftmax(nn.Module):
    def forward(self, x):
        return x.exp() / x.exp().sum(-1, keepdim=True)


class Residual(nn.Module):
    def forward(self, x):
        return (x + x) / 1000


class NaiveSigmoid(nn.Module):
    """Its exp overflows without harm."""

    def forward(self, x):
        return 1 / (1 + (-x).exp())


class Phase(nn.Module):
    """At 2000, float16 steps by 1 or 2."""

    def forward(self, x):
        return x.sin()


# By name: the layer, and the largest value that reaches it in a sound model and in one that float16 spoils.
LAYERS = {
    "sum of squares": (RmsNorm, 15, 400),
    "exp": (NaiveSoftmax, 4, 14),
    "residual stream": (Residual, 8_000, 50_000),
    "phase": (Phase, 2, 2_000),
}


class Block(nn.Module):
    def __init__(self, layer, largest, x):
        super().__init__()
        self.widen, self.layer, self.project = nn.Linear(16, 16), layer, nn.Linear(16, 16)
        gain = largest / self.widen(x).max().item()
        self.widen.weight.data *= gain
        self.widen.bias.data *= gain

    def forward(self, x):
        return self.project(self.layer(self.widen(x)))


class Net(nn.Module):
    def __init__(self, layer, largest):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(nn.Linear(16, 16), nn.Identity())
        self.blocks[1] = Block(layer, largest, self.blocks[0](example()))
        self.eval()

    def forward(self, x):
        return self.blocks(x)


def example():
    return torch.randn(8, 16, generator=torch.Generator().manual_seed(1))


def net(name, *, is_sound):
    kind, sound, spoilt = LAYERS[name]
    return Net(kind(), sound if is_sound else spoilt)


def converted(path, *, keep_io_types=True, **options):
    """The back end of the file, once ONNX Runtime's own converter has made it float16."""
    half = onnxruntime.transformers.float16.convert_float_to_float16(onnx.load(path), keep_io_types=keep_io_types)
    onnx.save(half, path, **options)
    return registry.create("onnx-file", file=str(path))


def half_file(model, path, *, dynamo=False, **options):
    names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(model, (example(),), path, dynamo=dynamo, verbose=False, external_data=False, **names)
    return converted(path, **options)
