"""``torchparity check``."""

from typing import Annotated

import typer

from torchparity.cli.command import RunFlags, Without
from torchparity.workflows.check.options import CheckOptions


def check(options: Annotated[CheckOptions, Without({"filter", "exclude", "tier"})], flags: RunFlags) -> None:
    """Export or compile a model, and compare its outputs with those of eager PyTorch.

    A TARGET is file.py:function, package.module:function, timm:NAME, torchvision:NAME, or hf: with a class
    name, hub id or folder. The function returns (module, args), (module, args, kwargs) or a
    torchparity.Target. kernelbench:FILE is a problem in KernelBench's form.
    With no TARGET, those under [tool.torchparity] in pyproject.toml are checked.
    """
    from torchparity.cli import running
    from torchparity.workflows.check.plan import Planner

    raise typer.Exit(running.run(Planner(options).experiment(), flags.writing_to("check")))
