"""Seeded weights under which every layer matters and the output depends on the input.

As initialised, many networks give outputs near 1e-7, or switch whole branches off with a zero gain.
A check on such a model passes a back end that returns zeros or skips those branches.
"""

import torch
from torch import nn

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_GAIN_WORDS = ("weight", "gamma", "gain", "scale", "alpha")
_VARIANCE_FLOOR = 0.1  # of a layer's mean square


def constants(module: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and running statistics that hold one number several times, as those of a new norm do."""
    statistics = [(name, each) for name, each in module.named_buffers() if name.endswith(("_mean", "_var"))]
    return {name: tensor for name, tensor in [*module.named_parameters(), *statistics] if _is_constant(tensor)}


def _is_constant(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta
    if not (is_plain and tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() > 1):
        return False
    values = tensor.detach().reshape(-1)
    return bool(values[0].isfinite() and values[0] == values[1] and (values == values[0]).all())


def randomise_constants(module: nn.Module, generator: torch.Generator) -> None:
    """Give random values to every parameter that starts as a constant."""
    for layer in module.modules():
        for name, parameter in layer.named_parameters(recurse=False):
            values = parameter.data
            if not values.is_floating_point() or not values.numel():
                continue
            start = float(values.reshape(-1)[0])
            if (values.reshape(-1)[:64] != start).any() or (values != start).any():
                continue
            if abs(start) > 1e-2:
                values.uniform_(0.75, 1.25, generator=generator).mul_(start)
            elif name == "weight" and values.squeeze().dim() > 1:
                values.normal_(0, values[0].numel() ** -0.5, generator=generator)
            elif any(word in name for word in _GAIN_WORDS):  # A residual branch that starts switched off.
                values.uniform_(0.1, 0.3, generator=generator)
            elif isinstance(layer, _BATCH_NORMS):
                # Centred activations make a deep random network chaotic, which makes the check less sensitive.
                values.uniform_(0.25, 1.25, generator=generator)
            else:
                values.normal_(0, 0.02, generator=generator)


def calibrate(module: nn.Module, images: torch.Tensor) -> None:
    """Set each batch norm's statistics from one pass, in evaluation mode, over ``images``."""

    def measure(layer: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
        assert isinstance(layer.running_mean, torch.Tensor) and isinstance(layer.running_var, torch.Tensor)
        variance, mean = torch.var_mean(args[0], [0, *range(2, args[0].dim())], correction=0)
        # A few images say little about a pooled feature, and a variance near 0 would blow it up.
        layer.running_var.copy_(variance + _VARIANCE_FLOOR * (variance + mean.square()).mean())
        layer.running_mean.copy_(mean)

    norms = [layer for layer in module.modules() if isinstance(layer, _BATCH_NORMS) and layer.track_running_stats]
    hooks = [layer.register_forward_pre_hook(measure) for layer in norms]
    try:
        if hooks:
            with torch.no_grad():
                module.eval()(images)
    finally:
        for hook in hooks:
            hook.remove()


def images(shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    """Noise at three scales. White noise alone looks the same in every image once it is pooled."""
    total = torch.randn(shape, generator=generator)
    for cells in (2, 12):
        coarse = torch.randn((*shape[:2], cells, cells), generator=generator)
        total += nn.functional.interpolate(coarse, size=shape[2:], mode="bilinear")
    return total * 0.7
