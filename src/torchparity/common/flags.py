"""Options objects, which flags fill and which print their own flags, and the flags that commands share."""

import inspect
import re
from dataclasses import MISSING, Field, dataclass, field, fields
from typing import Annotated, Any

from typer import Option

from torchparity.common.axes import DTYPES, MAX_BATCH_SIZE
from torchparity.common.errors import UsageError

SAMPLES = 32  # of each operator
NEW_TOKENS = 32


def repeatable() -> Any:
    """The default of a flag that may be given several times."""
    return field(default_factory=list)


def default_of(each: Field[Any]) -> Any:
    return each.default if each.default_factory is MISSING else each.default_factory()


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field is a flag of the same name, and is annotated with that flag's ``typer.Option``."""

    @classmethod
    def flag_fields(cls) -> list[Field[Any]]:
        """In the order of ``--help``: a class's own fields before those that it inherits."""
        order = [name for kind in cls.__mro__ for name in inspect.get_annotations(kind)]
        return sorted(fields(cls), key=lambda each: order.index(each.name))

    def given(self, *names: str) -> dict[str, Any]:
        """Those of these options that are not at their default."""
        chosen = ((each, getattr(self, each.name)) for each in self.flag_fields() if each.name in names)
        return {each.name: value for each, value in chosen if value != default_of(each)}

    def flags(self) -> list[str]:
        """The command-line arguments that give these options. Defaults are left out.

        Example:
            >>> Variant(seq_len=64, reduced=True).flags()
            ['--seq-len', '64', '--reduced']
        """
        words = []
        for name, value in self.given(*vars(self)).items():
            flag = f"--{name.replace('_', '-')}"
            for item in value if isinstance(value, list) else [value]:
                words += [flag] if item is True else [flag, str(item)]
        return words


DTypes = Annotated[list[str], Option("--dtype", metavar="DTYPE", help=f"{', '.join(DTYPES)}. Repeatable.")]
Devices = Annotated[
    list[str],
    Option("--device", metavar="DEVICE", help="A torch device. Repeat it for a worker on each GPU. [default: cpu]"),
]
Provider = Annotated[
    str | None, Option("--provider", metavar="NAME", help="ONNX Runtime's execution provider, such as webgpu or cuda.")
]
Modes = Annotated[list[str], Option("--mode", metavar="MODE", help="inference (eval) or training (train). Repeatable.")]
Repeat = Annotated[
    int | None, Option("--repeat", "-n", min=1, max=100_000, metavar="N", help="Timing samples. [default: at least 10]")
]
BatchSize = Annotated[
    int | None, Option("--batch-size", "-b", min=1, max=MAX_BATCH_SIZE, metavar="N", help="Batch size.")
]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="The encoding of a data file that is not Unicode, such as cp1250.")
]
SeqLen = Annotated[int | None, Option(min=1, max=2**20, metavar="N", help="Tokens for a text model.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 2, metavar="N", help="Seed of weights and inputs.")]


@dataclass(frozen=True, kw_only=True)
class Variant(Options):
    """The optional axes of a check. A field here is a flag, a part of the case id and a setting of the worker."""

    seq_len: SeqLen = None
    freezing: Annotated[bool, Option("--freezing", help="Let inductor fold the weights in, for inference.")] = False
    compile_mode: Annotated[
        str | None, Option(metavar="MODE", help="torch.compile's mode for inductor, such as max-autotune.")
    ] = None
    provider: Provider = None
    workaround: Annotated[
        str | None, Option(metavar="FILE", help="Export or compile with this workaround, which `explain` has written.")
    ] = None
    channels_last: Annotated[bool, Option("--channels-last", help="Use the channels-last memory format.")] = False
    reduced: Annotated[bool, Option("--reduced", help="Build a library's model with few layers.")] = False
    pretrained: Annotated[bool, Option("--pretrained", help="Download real weights in place of seeded ones.")] = False
    generate: Annotated[bool, Option("--generate", help="Check generation with a key-value cache, step by step.")] = (
        False
    )
    max_new_tokens: Annotated[
        int | None, Option(min=1, max=2**14, metavar="N", help=f"Steps of --generate. [default: {NEW_TOKENS}]")
    ] = None
    samples: Annotated[
        int | None,
        Option(min=1, max=2048, metavar="N", help=f"At most N samples of each operator. [default: {SAMPLES}]"),
    ] = None
    seed: Seed = 0

    def variant(self) -> dict[str, Any]:
        """The axes that are not at their default, as a case stores them."""
        return self.given(*(each.name for each in fields(Variant)))


def parse_devices(given: list[str]) -> tuple[str, list[str]]:
    """The type of device, which is an axis, and the numbered accelerators, which are not.

    Example:
        >>> parse_devices(["cuda:0", "cuda:1"])
        ('cuda', ['cuda:0', 'cuda:1'])
    """
    found = []
    for text in given or ["cpu"]:
        if not (match := re.fullmatch(r"([a-z_][a-z0-9_]*)(?::(\d{1,3}))?", text.strip().lower())):
            raise UsageError(f"--device takes a torch device such as cpu, cuda or xpu:1, not {text!r}")
        found.append(match)
    kind = found[0][1]
    if any(match[1] != kind for match in found):
        raise UsageError("one run uses one kind of device; repeat --device only to name several GPUs")
    return kind, [] if kind == "cpu" else list(dict.fromkeys(f"{kind}:{int(match[2] or 0)}" for match in found))
