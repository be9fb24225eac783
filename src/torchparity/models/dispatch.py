"""Which of ATen's operators a piece of eager code reaches."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torchparity.common import private_api


@contextmanager
def recording() -> Iterator[set[Any]]:
    operators = set()

    class Listing(private_api.get("torch.utils._python_dispatch:TorchDispatchMode")):  # type: ignore[misc]
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            operators.add(func)
            return func(*args, **kwargs or {})

    with Listing():
        yield operators
