"""The options of ``fuzz``."""

from dataclasses import dataclass
from typing import Annotated

from typer import Option

from torchparity.backends.registry import NAMES
from torchparity.common import flags as o

DEFAULT_SECONDS, MAX_SECONDS, MAX_PROGRAMS = 60.0, 7 * 24 * 3600.0, 10**6


@dataclass(frozen=True, kw_only=True)
class FuzzOptions(o.Options):
    backend: Annotated[
        str,
        Option(
            metavar="NAME",
            help=f"{', '.join(NAMES)}, another torch.compile back end, a name from the config, or module:object.",
        ),
    ] = "dynamo-onnx"
    seconds: Annotated[
        float | None,
        Option(min=0.1, max=MAX_SECONDS, metavar="N", help=f"Search for this long. [default: {DEFAULT_SECONDS:g}]"),
    ] = None
    programs: Annotated[
        int | None,
        Option(min=1, max=MAX_PROGRAMS, metavar="N", help="Check this many programs, however long it takes."),
    ] = None
    seed: Annotated[int, Option(min=0, max=2**32 - 2, metavar="N", help="Each seed has programs of its own.")] = 0
    first: Annotated[int, Option(min=0, max=10**12, metavar="N", help="The number of the first program.")] = 0
    no_explain: Annotated[
        bool, Option("--no-explain", help="Do not look for the optimization behind each finding, or for a workaround.")
    ] = False
    device: Annotated[str, Option(metavar="DEVICE", help="A torch device.")] = "cpu"
    provider: o.Provider = None
    check_timeout: Annotated[
        float,
        Option(
            "--timeout",
            min=0.001,
            max=MAX_SECONDS,
            metavar="SECONDS",
            help="A check that takes longer counts as a hang.",
        ),
    ] = 300.0
