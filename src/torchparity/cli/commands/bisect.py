"""``torchparity bisect``."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from torchparity.cli.commands import explain as one

if TYPE_CHECKING:
    from torchparity.workflows.bisect.releases import Change, Tried


def bisect(
    package: Annotated[
        str,
        Option(metavar="NAME", help="onnxruntime, onnxscript, onnx, transformers, timm, torch, or another you have."),
    ],
    good: Annotated[str, Option(metavar="VERSION", help="A release with the status that you want.")],
    bad: Annotated[str, Option(metavar="VERSION", help="A release with another status; older or newer.")],
    options: one.OneCase,
    flags: one.OneRun,
    cache: Annotated[
        Path | None, Option(metavar="DIR", help="Where releases are kept. [default: ~/.cache/torchparity/overlays]")
    ] = None,
) -> None:
    """Find the release of a package at which a case's status changed.

    Releases are installed into a cache, and your environment stays as it is.
    """
    from torchparity.cli import running
    from torchparity.common.files import write_text
    from torchparity.report.terminal import say
    from torchparity.results import folders
    from torchparity.runner import execute
    from torchparity.workflows.bisect import attempts, overlay, releases

    planner, case = one.one_case(options, "bisect")
    folder = running.run_options(flags.writing_to("bisect")).out
    package = overlay.check_package(package)
    versions = attempts.between(package, good, bad)
    command = [*planner.experiment([case]).repeat(case), *replace(flags, out=None).flags()]
    found = releases.Bisection(case_id=case.case_id, package=package, good=versions[0], bad=versions[-1])

    def save(**findings: object) -> None:
        nonlocal found
        found = found.model_copy(update=findings)
        write_text(folder / releases.FILE, found.model_dump_json(indent=2) + "\n")

    def attempt(version: str) -> "Tried":
        out = folder / f"{package}-{version}"
        tried = attempts.run(package, version, command, cache or overlay.default_cache(), out)
        say(f"{package} {version}: {tried.summary}")
        save(tried=[*found.tried, tried])
        return tried

    with folders.locked(folder), execute.interruptible():
        if (earlier := folder / releases.FILE).exists():
            if b'"case_id":' not in earlier.read_bytes():
                folders.refuse_collisions(folder, [releases.FILE])
            aside = folder / folders.PREVIOUS / f"bisect-{earlier.stat().st_mtime_ns}.json"
            aside.parent.mkdir(exist_ok=True)
            say(f"moved the earlier {earlier} to {earlier.replace(aside)}", "yellow", errors=True)
        say(f"bisecting {len(versions)} releases of {package} for {case.case_id}", errors=True)
        change = releases.search(versions, attempt)
        save(last_good=change.last_good.version, first_bad=change.first_bad.version, undecided=change.undecided)
    say()
    for line in _conclusion(package, change):
        say(line, "bold")
    say(f"details: {folder / releases.FILE}")
    raise typer.Exit


def _conclusion(package: str, change: "Change") -> list[str]:
    from packaging.version import Version

    old, new = sorted((change.last_good, change.first_bad), key=lambda tried: Version(tried.version))
    what = f"The status changed from {old.status} to {new.status}"
    if change.undecided:
        between = ", ".join(sorted(change.undecided, key=Version))
        lines = [
            f"{what} in the range after {package} {old.version}, up to {new.version}.",
            f"It cannot be narrowed: {between} could not be tried, or gave another status.",
        ]
    else:
        lines = [f"{what} in {package} {new.version}; the release before it is {old.version}."]
    others = sorted({*old.overlay, *new.overlay} - {package})
    moved = [
        f"{name} ({old.overlay.get(name, 'as installed')} to {new.overlay.get(name, 'as installed')})"
        for name in others
        if old.overlay.get(name) != new.overlay.get(name)
    ]
    return lines + ([f"Its dependencies changed with it, and may be the cause: {', '.join(moved)}."] if moved else [])
