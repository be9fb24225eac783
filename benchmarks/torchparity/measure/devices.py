"""Making sure that a device is there, and that it computes in the precision asked for."""

import torch

from torchparity.errors import UsageError, unknown

_KINDS = ("cpu", "cuda", "xpu", "mps")


def check(name: str) -> dict[str, str | int]:
    """Refuse an absent device. Returns what the environment should record of it."""
    try:
        device = torch.device(name)
    except RuntimeError:
        raise unknown("device", name, _KINDS) from None
    facts: dict[str, str | int] = {
        "torch_build": f"{torch.__version__} {torch.version.git_version[:10]}",
        "tf32": "off",
    }
    if device.type == "cpu":
        return facts
    module = getattr(torch, device.type, None)
    count = module.device_count() if module and hasattr(module, "is_available") and module.is_available() else 0
    if (device.index or 0) >= count:
        raise UsageError(
            f"device {name} is not available: torch {torch.__version__} sees {count} of kind {device.type}"
        )
    describe = getattr(module, "get_device_name", lambda index: device.type)
    return facts | {f"{device.type}:{device.index or 0}": describe(device.index or 0)}


def use(name: str) -> None:
    """Make a card the current one, with TF32 off: it rounds float32 products to 10 bits."""
    device = torch.device(name)
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index or 0)
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cudnn.allow_tf32 = False


def has_cards() -> bool:
    """Whether running torch code here might start a GPU driver, which no forked worker could then use."""
    return bool(torch.cuda.device_count() or torch.xpu.device_count())  # Counting starts none.


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
