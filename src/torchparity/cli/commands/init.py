"""``torchparity init``."""

from pathlib import Path
from typing import Annotated

from typer import Option


def init(
    source: Annotated[
        str | None,
        Option(
            metavar="REQUIREMENT",
            help="Where CI installs torchparity from, as pip takes it. [default: the git commit that it was "
            "installed from, or else a wheel put into parity/]",
        ),
    ] = None,
    shards: Annotated[int, Option(min=1, max=256, metavar="N", help="Jobs in the workflow's matrix.")] = 2,
) -> None:
    """Add the gate to the repository in this folder.

    It writes an example target, the config, Nox sessions and a GitHub workflow, and overwrites nothing. The
    sessions install your project with its dependencies, so a target can be package.module:function.
    """
    from torchparity.report import terminal
    from torchparity.workflows.init import scaffold

    for line in list(scaffold.write(Path(), source, shards)):  # A closed pipe must not stop it halfway.
        terminal.say(line)
    noxfile = scaffold.noxfile_name(Path())
    terminal.say()
    terminal.say(f"Next: `torchparity check`, or `nox {'' if noxfile == 'noxfile.py' else f'-f {noxfile} '}-s parity`.")
    terminal.say("Then name your own models in pyproject.toml, and commit these files, parity/ included.")
