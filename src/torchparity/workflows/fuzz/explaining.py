"""Asking ``explain`` for the optimization behind a finding, and for a workaround."""

import shutil
from pathlib import Path

from torchparity.results.record import Case
from torchparity.runner.channel import Channel, Task
from torchparity.workflows.check.options import CheckOptions
from torchparity.workflows.check.plan import Planner
from torchparity.workflows.explain import worker
from torchparity.workflows.explain.record import Explanation
from torchparity.workflows.fuzz import plan


def explain(case: Case, task: Task, target: Path) -> Explanation:
    """What ``torchparity explain`` finds for the file of a finding. Its own files last until this worker ends."""
    options = CheckOptions(
        targets=[f"{target}:build"],
        backend=[case.backend],
        mode=[case.mode],
        device=[task.device],
        provider=str(case.variant["provider"]) if "provider" in case.variant else None,
        scenario=["accuracy"],
    )
    planner, folder = Planner(options), task.scratch / "explain"
    check = planner.experiment(planner.cases[:1])
    folder.mkdir()
    own = {"cases": check.cases, "settings": check.settings, "out": folder, "threads": 1, "shared_threads": 1}
    worker.run(task.model_copy(update=own), Channel(None))
    return Explanation.read(folder)


def keep_workaround(found: Explanation, name: str, out: Path) -> dict[str, str]:
    """Copy its files into the run's folder, and return their names there."""
    if not found.workaround:
        return {}
    folder = Path(found.workaround.file).parent
    files = {file: kept for file, kept in plan.workaround_files(name).items() if (folder / file).exists()}
    for file, kept in files.items():
        (out / kept).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / file, out / kept)
    return files
