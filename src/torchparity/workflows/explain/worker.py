"""The worker of ``explain``. It never loads the model, so each child that it forks starts clean."""

import os
import shutil
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from torchparity.results.record import Stage, Status
from torchparity.runner import machine, process
from torchparity.runner.channel import Channel, Task
from torchparity.workflows.explain.investigation import ABOUT, DRAFTS, JOURNAL, WHOLE, About, Investigation
from torchparity.workflows.explain.journal import Journal
from torchparity.workflows.explain.record import DATA, GRAPH, SCRIPT, Explanation
from torchparity.workflows.explain.scripts import reproducer

_NOT_SHOWN = 3
_IRRELEVANT_PACKAGES = ("torchparity", "accelerate", "datasets")


def run(task: Task, channel: Channel) -> None:
    case = task.cases[0]
    channel.working_on([case])
    packages = machine.environment(task.threads).packages
    versions = {name: version for name, version in packages.items() if name not in _IRRELEVANT_PACKAGES}
    blank = Explanation(case_id=case.case_id, versions=versions)
    blank.write(task.out)
    while code := _in_child(lambda: Investigation(task, blank).run()):
        if not Journal(task.scratch / JOURNAL).record_death(process.describe_exit(code)):
            break
    found = Explanation.read(task.out)
    if code:
        found = _noted(found, f"the search {process.describe_exit(code)} before it was done; the log says why")
    elif found.stage:
        found.model_copy(update={"complete": False}).write(task.out)
        found = _with_reproducer(found, task)
    found.write(task.out)
    whole = Journal(task.scratch / JOURNAL).outcome(WHOLE)
    if whole:
        channel.deliver(case.result(whole.status, whole.stage, whole.detail))
    else:
        channel.deliver(case.result(Status.CRASH, Stage.LOAD, found.notes[-1]))


def _in_child(body: Callable[[], object]) -> int:
    pid = process.fork(body)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)  # compilers that it left running
    return code


def _noted(found: Explanation, note: str) -> Explanation:
    return found.model_copy(update={"notes": [*found.notes, note]}) if note else found


def _with_reproducer(found: Explanation, task: Task) -> Explanation:
    """Keep the first draft that fails, in a process that has never seen the model."""
    for folder in sorted((task.scratch / DRAFTS).glob("*")):
        about = About.model_validate_json((folder / ABOUT).read_bytes())
        if _fails(folder / SCRIPT, about):
            for name in (SCRIPT, DATA, GRAPH):
                if (folder / name).exists():
                    shutil.copyfile(folder / name, task.out / name)
            kept = {"reproducer": str(task.out / SCRIPT), "reproducer_needs": about.needs}
            return _noted(found.model_copy(update=kept), about.note)
    return _noted(
        found,
        "there is no reproducer: no script of this part fails by itself. The fault may need a hook, "
        "or something else that the model's file sets up",
    )


def _fails(script: Path, about: About) -> bool:
    def body() -> None:
        print(f"--- running the reproducer's draft {script.parent.name}")
        shown = reproducer.shows(script, about.fault)
        process.flush_output()
        os._exit(0 if shown else _NOT_SHOWN)

    code = _in_child(body)
    return code not in (0, _NOT_SHOWN) if about.fault.status == Status.CRASH else code == 0
