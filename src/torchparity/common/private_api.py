"""Private APIs of torch are fetched here, so that one which has moved gives a clear error."""

import functools
import pkgutil
from importlib import metadata
from typing import Any

from torchparity.common.errors import UsageError


@functools.cache
def get(name: str) -> Any:
    """The object that ``module:attribute`` names."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise UsageError(
            f"torchparity needs {name.replace(':', '.').rstrip('.')}, a private API that torch "
            f"{metadata.version('torch')} does not have ({error}). Use a release of torch that the README lists, "
            "or a newer torchparity"
        ) from None
