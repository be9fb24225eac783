"""``torchparity compare``."""

from pathlib import Path
from typing import Annotated

import typer

from torchparity.common.axes import choose
from torchparity.common.errors import UsageError
from torchparity.models.suites.registry import SUITES


def compare(
    old: Annotated[Path, typer.Argument(metavar="OLD", show_default=False)],
    new: Annotated[Path, typer.Argument(metavar="NEW", show_default=False)],
    threshold: Annotated[
        float, typer.Option(metavar="SHARE", help="The least slow-down that fails; 0.1 is 10%.")
    ] = 0.1,
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="KIND", help="Show, but do not fail on: worse, vanished, moved or slower. Repeatable."),
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where its reports go.")] = Path("reports/compare"),
) -> None:
    """Compare a run with an earlier one: the gate for a pull request or an upgrade.

    It fails for a status that got worse, a case that vanished, reference outputs that moved under the same
    weights and inputs, and a back end that is significantly slower against eager. OLD and NEW are folders of
    results, or CSV files of PyTorch's benchmark runner, or folders of those.
    """
    from torchparity.report import comparison
    from torchparity.results.comparing import compare as comparing

    if not 0 < threshold <= 1:
        raise UsageError(f"--threshold takes a share above 0 and up to 1, such as 0.1 for 10%, not {threshold:g}")
    allowed = [comparing.Kind(choose("kind", kind, map(str, comparing.RED_KINDS), "--allow")) for kind in allow or []]
    found = comparing.compare(comparing.load(old, list(SUITES)), comparing.load(new, list(SUITES)), threshold, allowed)
    comparison.publish(found, out)
    raise typer.Exit(0 if found.passed else 1)
