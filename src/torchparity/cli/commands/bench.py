"""``torchparity bench``."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from torchparity.backends.registry import EXPORTERS, FILE_FLAGS
from torchparity.cli.command import RunFlags, Without
from torchparity.common.axes import choose
from torchparity.common.errors import UsageError, unknown
from torchparity.models.suites.registry import QUICK_MODELS, SUITES
from torchparity.workflows.check.options import CheckOptions

_QUICK_REPEAT = 5


def bench(
    options: Annotated[
        CheckOptions,
        Without({"targets", "target", *FILE_FLAGS, "data", "column", "label_column", "encoding", "require", "output"}),
    ],
    flags: RunFlags,
    quick: Annotated[bool, Option("--quick", help="Electra and lcnet_050 on both exporters, timed.")] = False,
    inductor_log: Annotated[
        Path | None,
        Option(metavar="DIR", help="Also add rows and logs under DIR/{suite}/{dtype}/, as PyTorch's scripts do."),
    ] = None,
) -> None:
    """Check and time a suite of models or operators.

    Every combination of the repeatable flags is run. Weights are seeded, so nothing is downloaded.

    A back end of your own is a class with a method prepare(request). It gets request.module, request.args and
    request.kwargs, and returns a function that is called as the model is.
    """
    from torchparity.cli import running
    from torchparity.results.pytorch import pytorch_csv
    from torchparity.results.record import Result
    from torchparity.workflows.check.plan import Planner

    if not options.suite and not quick:
        raise UsageError(f"choose --quick, or --suite with one of {', '.join(SUITES)}")
    flags = flags.writing_to("quick_bench" if quick else "bench")

    def on_result(result: Result) -> None:
        if inductor_log and flags.out:
            pytorch_csv.add_to_log_tree(inductor_log, result, flags.out)

    experiment = Planner(quick_options(options) if quick else options).experiment()
    raise typer.Exit(running.run(experiment, flags, on_result=on_result))


def quick_options(options: CheckOptions) -> CheckOptions:
    """The quick bench, as far as ``options`` do not say otherwise."""
    chosen = [choose("suite", name, SUITES) for name in options.suite] or [suite for suite, _ in QUICK_MODELS]
    models = [model for suite, model in QUICK_MODELS if suite in chosen]
    if not models:
        raise UsageError(f"the selection is empty: --quick has no model of {chosen[0]}")
    for name in set(options.model) - set(models):
        raise unknown("model", name, models)
    return replace(
        options,
        suite=chosen,
        model=options.model or models,
        backend=options.backend or list(EXPORTERS),
        performance=options.performance or not options.scenario,
        repeat=options.repeat or _QUICK_REPEAT,
    )
