"""Which releases ``bisect`` searches, and running its case on one of them."""

from pathlib import Path

from packaging.version import InvalidVersion, Version

from torchparity.common.errors import UsageError
from torchparity.results import folders, store
from torchparity.runner import process
from torchparity.workflows.bisect import overlay
from torchparity.workflows.bisect.releases import Tried

_IMPORT_ERRORS = (ImportError.__name__, ModuleNotFoundError.__name__)


def between(package: str, good: str, bad: str) -> list[str]:
    """The releases from the good end to the bad one. An end may be one that pip does not list, as a pre-release."""
    try:
        first, last = Version(good), Version(bad)
    except InvalidVersion as error:
        raise UsageError(f"--good and --bad take versions such as 1.22.0. {error}") from None
    if first == last:
        raise UsageError(f"--good and --bad are both {first}")
    low, high = sorted((Version(first.public), Version(last.public)))
    inside = [version for version in overlay.releases(package) if low < Version(version.public) < high]
    return [str(version) for version in sorted([first, *inside, last], reverse=first > last)]


def run(package: str, version: str, command: list[str], cache: Path, folder: Path) -> Tried:
    """Run the case as `check` or `bench` does, with the release in front of the environment."""
    try:
        layer = overlay.provide(package, Version(version), cache)
    except overlay.Unusable as error:
        return Tried(version=version, detail=str(error))
    folders.move_aside(folder)  # A run that cannot start must not be taken for the one before it.
    done = process.run_python(["-m", "torchparity", *command, "--out", str(folder)], layer.environment())
    facts = {"version": version, "overlay": layer.contents()}
    if not (results := store.load(folder).results if folders.has_run(folder) else []):
        last_words = "".join(done.stderr.strip().splitlines()[-1:]).removeprefix("torchparity: ")
        return Tried.model_validate(facts | {"detail": f"cannot run the case: {last_words}"})
    result, facts = results[0], facts | {"results": str(folder)}
    if result.cause and result.cause.error_type in _IMPORT_ERRORS:  # Another package needs what this release lacks.
        return Tried.model_validate(facts | {"detail": f"does not import: {result.detail}"})
    return Tried.model_validate(facts | {"status": result.status, "stage": result.stage, "detail": result.detail})
