"""The ``torchparity`` command."""

import errno
import io
import os
import sys
from collections.abc import Callable
from typing import Annotated, NoReturn

import typer

from torchparity import __version__
from torchparity.cli.command import with_flags
from torchparity.cli.commands import (
    amp,
    bench,
    bisect,
    check,
    compare,
    explain,
    finetune,
    fuzz,
    init,
    merge,
    report,
    sweep,
)
from torchparity.cli.help import Command, Commands
from torchparity.common.errors import TorchParityError

COMMANDS: tuple[Callable[..., None], ...] = (
    check.check,
    bench.bench,
    sweep.sweep,
    finetune.finetune,
    amp.amp,
    fuzz.fuzz,
    merge.merge,
    report.report,
    compare.compare,
    explain.explain,
    bisect.bisect,
    init.init,
)

app = typer.Typer(
    cls=Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in COMMANDS:
    app.command(cls=Command)(with_flags(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"torchparity {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """After export, compilation or quantisation, does a PyTorch model still compute the same thing, and how fast?

    Start with `torchparity check model.py:build`, where build() returns (module, example_arguments). `torchparity
    COMMAND --help` shows examples. The exit code is 0 if the run passes, 1 if it fails, and 2 for bad usage or input.
    """


def guarded(body: Callable[[], object]) -> NoReturn:
    """Run a program. This is the one place where errors become a message and an exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every terminal or log takes UTF-8.
    try:
        body()
    except TorchParityError as error:
        _fail(str(error), error.exit_code)
    except KeyboardInterrupt:
        _fail("interrupted", 130)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        advice = ". Results so far are kept: make room, then run again with --resume" if full else ""
        _fail(f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}{advice}", 1 if full else 2)
    sys.exit(0)


def _fail(message: str, code: int) -> NoReturn:
    from torchparity.report import terminal

    terminal.say(f"torchparity: {message}", errors=True)  # The message may quote the user's text.
    sys.exit(code)


def _run() -> NoReturn:
    try:
        sys.exit(app(prog_name="torchparity", standalone_mode=False))
    except typer.TyperException as error:
        if not sys.argv[1:]:  # The message is the help.
            print(error.format_message(), file=sys.stderr)
            sys.exit(error.exit_code)
        _fail(f"{error.format_message()} (--help lists the commands and flags.)", error.exit_code)


def main() -> NoReturn:
    guarded(_run)
