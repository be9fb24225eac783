"""Does a PyTorch model still compute the same thing after export or compilation?

The names in ``__all__`` are the public API. Everything else in the package is private.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchparity.backends.protocol import Backend, Request
    from torchparity.models.axis import Axis
    from torchparity.models.target import Target, Tolerance
    from torchparity.workflows.assertion import assert_parity

# Both libraries would report usage, with the names of models. They read these when they start, in any of our processes.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

__version__ = "0.3.0"
__all__ = ["Axis", "Backend", "Request", "Target", "Tolerance", "assert_parity"]

_HOMES = {
    "Axis": "models.axis",
    "Backend": "backends.protocol",
    "Request": "backends.protocol",
    "Target": "models.target",
    "Tolerance": "models.target",
    "assert_parity": "workflows.assertion",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    # Resolved on first use, because the command line must start without importing torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'torchparity' has no attribute {name!r}")
    return getattr(import_module(f"torchparity.{_HOMES[name]}"), name)
