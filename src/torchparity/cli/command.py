"""Commands whose parameters are options objects. Typer sees each field of such an object as a flag."""

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import MISSING, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self, get_args, get_origin

from typer import Option

from torchparity.common.errors import TorchParityError, UsageError
from torchparity.common.flags import Options

DEFAULT_TIMEOUT = 1800.0


class Without(set[str]):
    """In ``Annotated[SomeOptions, Without(...)]``, the fields that a command does not offer."""


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    parameters, objects = [], {}
    for name, parameter in inspect.signature(command).parameters.items():
        annotated = get_origin(parameter.annotation) is Annotated
        kind, *notes = get_args(parameter.annotation) if annotated else [parameter.annotation]
        if not (isinstance(kind, type) and issubclass(kind, Options)):
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))
            continue
        offered = [each for each in kind.flag_fields() if not any(each.name in note for note in notes)]
        objects[name] = kind, [each.name for each in offered]
        for each in offered:
            default = None if each.default is MISSING else each.default
            parameters.append(
                inspect.Parameter(each.name, parameter.KEYWORD_ONLY, default=default, annotation=each.type)
            )

    @functools.wraps(command)
    def call(**given: Any) -> None:
        for name, (kind, names) in objects.items():
            given[name] = kind(**{flag: value for flag in names if (value := given.pop(flag)) is not None})
        try:
            command(**given)
        except TorchParityError as error:
            for flags in (value for value in given.values() if isinstance(value, RunFlags)):
                flags.writing_to(command.__name__).disown_old_results(error)
            raise

    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call


Timeout = Annotated[float, Option(min=0.001, metavar="SECONDS", help="Limit for one case.")]


def threads_flag(meaning: str) -> Any:
    return Option(min=1, max=1024, metavar="N", help=meaning)


@dataclass(frozen=True, kw_only=True)
class RunFlags(Options):
    """The flags of every command that runs cases."""

    out: Annotated[Path | None, Option(metavar="DIR", help="Where results go. [default: reports/COMMAND]")] = None
    jobs: Annotated[
        int | None, Option("--jobs", "-j", min=1, max=1024, metavar="N", help="Workers at a time. [default: cores]")
    ] = None
    threads: Annotated[int | None, threads_flag("Threads when timing. [default: cores]")] = None
    take_turns: Annotated[
        Path | None,
        Option(metavar="DIR", help="Time in turns with another run on this machine that names the same folder."),
    ] = None
    timeout: Timeout = DEFAULT_TIMEOUT
    resume: Annotated[bool, Option("--resume", help="Finish the run in --out.")] = False
    list_cases: Annotated[bool, Option("--list", help="Print the cases, and run none.")] = False
    shard: Annotated[str | None, Option(metavar="I/N", help="Run the I-th of N balanced parts, from 1.")] = None
    expected: Annotated[Path | None, Option(metavar="FILE", help="Known results; any other fails the run.")] = None
    update_expected: Annotated[bool, Option("--update-expected", help="Rewrite the rows of --expected that ran.")] = (
        False
    )
    record_load_failures: Annotated[
        bool, Option("--record-load-failures", help="Let --update-expected record model_fail_to_load too.")
    ] = False

    def disown_old_results(self, error: TorchParityError) -> None:
        """A shard that does not start leaves its old results behind, and `merge` must not take them for new ones."""
        from torchparity.results import folders, store

        is_part = (self.resume or self.shard) and not self.list_cases
        if self.out and is_part and not error.run_started and folders.has_run(self.out):
            with suppress(UsageError, OSError), folders.locked(self.out):
                store.mark_outdated(self.out, str(error).partition(". ")[0])

    def writing_to(self, default: str) -> Self:
        return replace(self, out=self.out or Path("reports", default))


SCHEDULING = Without({"jobs", "threads", "take_turns", "timeout", "resume", "list_cases", "shard"})
