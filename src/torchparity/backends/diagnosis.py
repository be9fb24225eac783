"""What a back end tells ``explain``: the stage of a fault, and how a stand-alone script runs the back end."""

import pkgutil
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from torchparity.backends.protocol import Request
from torchparity.results.record import Stage, Status


class FaultStage(StrEnum):
    """The stage of a back end that brings a fault in."""

    CAPTURE = "capture"
    SERIALIZATION = "serialization"
    TRANSLATION = "translation"
    EXPORTER_OPTIMIZER = "exporter_optimizer"
    RUNTIME_OPTIMIZER = "runtime_optimizer"
    RUNTIME_KERNEL = "runtime_kernel"
    DYNAMO = "dynamo"
    AOT_AUTOGRAD = "aot_autograd"
    INDUCTOR = "inductor"
    BACKEND = "backend"


class Rerun(NamedTuple):
    """How the failing part fared on a variant of its back end."""

    same_fault: bool
    is_right: bool
    status: Status
    stage: Stage
    detail: str

    @property
    def verdict(self) -> str:
        """For a variant that did not show the fault. One that could not run is no evidence."""
        if self.is_right:
            return "is right"
        if self.status == Status.FAIL_ACCURACY:
            return "is wrong in another way"
        return f"could not be tried ({self.detail[:120]}), so it is not ruled out"


@dataclass(frozen=True)
class Script:
    """A back end's share of a reproducer."""

    # The body of `convert(model, example)`, which returns a function of the example's tensors. It may use `torch`
    # and `Path`, and write to the temporary `folder`.
    convert: str
    imports: Sequence[str] = ()
    settings: Sequence[str] = ()  # statements to run first
    before_call: Sequence[str] = ()  # statements that may use `inputs`, a dict of tensors
    needs: Sequence[str] = ()  # packages or files beyond torch and the runtime
    graph: bytes | None = None  # the part as an ONNX file, to keep beside the script
    onnx_operators: Sequence[str] = ()
    note: str = ""

    @classmethod
    def of(cls, convert: str, **more: Sequence[str]) -> "Script":
        return cls(textwrap.dedent(convert).strip(), **more)  # type: ignore[arg-type]

    @classmethod
    def through_torchparity(cls, backend: str, request: Request) -> "Script":
        """For a back end that has no script of its own. ``backend`` is the source code that gives it."""
        training = ", training=True" if request.training else ""
        call = f'assert_parity(model, tuple(load()["inputs"][-1].values()), backend={backend}{training})'
        return cls(f"{call}\nreturn model", ["from torchparity import assert_parity"], needs=["torchparity"])


def keywords(options: dict[str, object]) -> str:
    """Keyword arguments as source code, each after a comma.

    Example:
        >>> print(f"f(x{keywords({'mode': 'fast'})})")
        f(x, mode='fast')
    """
    return "".join(f", {key}={value!r}" for key, value in options.items())


@contextmanager
def as_if_tracing(checks: Sequence[str]) -> Iterator[None]:
    """Have a model take the branches that it keeps for export or compilation."""
    with ExitStack() as restore:
        for module, _, name in (check.rpartition(".") for check in checks):
            home = pkgutil.resolve_name(module)
            restore.callback(setattr, home, name, getattr(home, name))
            setattr(home, name, lambda: True)
        yield
