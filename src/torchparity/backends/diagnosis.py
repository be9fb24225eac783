"""Where a back end's fault is: the operator that it lacks, its stage, and how a stand-alone script shows it."""

import pkgutil
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from torchparity.backends.protocol import Backend, Request
from torchparity.backends.workaround import Change
from torchparity.common.errors import TorchParityError
from torchparity.results.record import Stage, Status

# Exporters and runtimes give the operator that they lack in no other form than the text of their errors.
_UNSUPPORTED = {
    r"No ONNX function found for <OpOverload\(op='([\w.]+)', overload='(\w+)'": (
        "the exporter has no translation of {}.{}"
    ),
    r"Exporting the operator '([\w:]+)' to ONNX opset version (\d+)": (
        "the exporter has no translation of {} at opset {}"
    ),
    r"Could not find an implementation for (\w+)\(": "ONNX Runtime has no {} kernel for these types",
    r"Type 'tensor\((\w+)\)' of input parameter \S+ of operator \((\w+)\)": (
        "the graph gives {} to {}, which ONNX forbids"
    ),
    r"No conversion rule found for operations?: ([\w.:]+(?:, [\w.:]+)*)": "OpenVINO has no conversion of {}",
}


class Unsupported(TorchParityError):
    """Raised by a back end that knows which operator it lacks. The message says that, and nothing else."""


def unsupported(message: str, error_type: str = "") -> str:
    """What a back end lacks, if its error says that it has no translation or kernel for an operator."""
    if error_type == Unsupported.__name__:
        return message
    for pattern, reason in _UNSUPPORTED.items():
        if match := re.search(pattern, message):
            return reason.format(*match.groups())
    return ""


class FaultStage(StrEnum):
    """The stage of a back end that brings a fault in."""

    CAPTURE = "capture"
    SERIALIZATION = "serialization"
    TRANSLATION = "translation"
    EXPORTER_OPTIMIZER = "exporter_optimizer"
    RUNTIME_OPTIMIZER = "runtime_optimizer"
    RUNTIME_KERNEL = "runtime_kernel"
    HALF_PRECISION = "half_precision"
    LOWERING = "lowering"
    DELEGATE = "delegate"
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


# Checks the failing part on another back end, or on its own with a change. The label must be unique to that variant.
Rerunner = Callable[[str, Backend | Change], Rerun]


class Optimization(NamedTuple):
    """What brings a fault in, within its stage."""

    name: str | None
    change: Change | None  # that turns it off


def fewest_that_cure(switches: Sequence[str], cures: Callable[[Sequence[str]], bool]) -> list[str]:
    """Some of the switches, none of which can be spared. Empty where all of them together do not cure the fault.

    Example:
        >>> fewest_that_cure("abcdefgh", lambda some: "c" in some and "g" in some)
        ['c', 'g']
    """

    def among(rest: list[str], kept: list[str]) -> list[str]:
        if len(rest) == 1:
            return rest
        first, second = rest[: len(rest) // 2], rest[len(rest) // 2 :]
        for half in (first, second):
            if cures([*kept, *half]):
                return among(half, kept)
        needed = among(first, [*kept, *second])
        return needed + among(second, [*kept, *needed])

    return among(list(switches), []) if switches and cures(list(switches)) else []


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
        inputs = 'inputs = [tuple(each.values()) for each in load()["inputs"]]'
        # The script has no axes, so an input of another size must be the example.
        given = "model, inputs[-1]" if request.dynamic_axes else "Target(model, inputs[0], more_inputs=inputs[1:])"
        call = f"assert_parity({given}, backend={backend}{training})"
        return cls(
            f"{inputs}\n{call}\nreturn model", ["from torchparity import Target, assert_parity"], needs=["torchparity"]
        )


def keywords(options: dict[str, object]) -> str:
    """Keyword arguments as source code, each after a comma.

    Example:
        >>> print(f"f(x{keywords({'mode': 'fast'})})")
        f(x, mode='fast')
    """
    return "".join(f", {key}={value!r}" for key, value in options.items())


@contextmanager
def as_if_tracing(base: str, *, compiles_when_called: bool = False) -> Iterator[None]:
    """Have a model take the branches that it keeps for the export or compilation by this back end."""
    checks = ["torch.onnx.is_in_onnx_export"] if base in ("dynamo-onnx", "torchscript-onnx") else []
    if base != "torchscript-onnx":
        checks.append("torch.compiler.is_compiling")
        if not compiles_when_called:
            checks.append("torch.compiler.is_exporting")
    with ExitStack() as restore:
        for module, _, name in (check.rpartition(".") for check in checks):
            home = pkgutil.resolve_name(module)
            restore.callback(setattr, home, name, getattr(home, name))
            setattr(home, name, lambda: True)
        yield
