"""The worker of ``explain``. It never loads the model, so each of its children starts clean."""

import shutil
import sys
from contextlib import closing
from pathlib import Path

from torchparity.backends.diagnosis import FaultStage
from torchparity.results.failure import CaseFailed
from torchparity.results.record import Stage, Status
from torchparity.runner import machine
from torchparity.runner.channel import Channel, Task
from torchparity.runner.forkserver import CopyOfThisProcess
from torchparity.runner.isolated import Isolated
from torchparity.workflows.explain.investigation import WHOLE, Investigation, WrittenDraft
from torchparity.workflows.explain.journal import Journal
from torchparity.workflows.explain.record import DATA, GRAPH, SCRIPT, Explanation
from torchparity.workflows.explain.scripts import reproducer

_IRRELEVANT_PACKAGES = ("torchparity", "accelerate", "datasets")


def run(task: Task, channel: Channel) -> None:
    case, journal = task.cases[0], Journal()
    channel.working_on([case])
    packages = machine.environment(task.threads).packages
    versions = {name: version for name, version in packages.items() if name not in _IRRELEVANT_PACKAGES}
    blank = Explanation(case_id=case.case_id, versions=versions)
    blank.write(task.out)
    with closing(Isolated(CopyOfThisProcess(task.scratch), on_note=journal.put, on_output=_log)) as child:
        try:
            drafts = _search(child, task, blank, journal)
        except CaseFailed as death:
            found = Explanation.read(task.out).noted(f"the search was not finished: {death.detail}; the log says why")
        else:
            found = Explanation.read(task.out)  # It is not yet complete, in case the drafts take too long.
            if drafts or found.stage not in (None, FaultStage.HALF_PRECISION):  # An overflow shows only on a device.
                found = _with_reproducer(found, drafts, child, task.out)
            found = found.model_copy(update={"complete": True})
    found.write(task.out)
    if whole := journal.outcomes.get(WHOLE):
        channel.deliver(case.result(whole.status, whole.stage, whole.detail))
    else:
        channel.deliver(case.result(Status.CRASH, Stage.LOAD, found.notes[-1]))


def _log(printed: bytes) -> None:
    sys.stdout.buffer.write(printed)


def _search(child: Isolated, task: Task, blank: Explanation, journal: Journal) -> list[WrittenDraft]:
    """Start again after each check that kills the child."""
    while True:
        try:
            return list(child.call(_investigate, task, blank, journal))
        except CaseFailed as death:
            if not journal.record_death(death):
                raise


def _investigate(channel: Channel, task: Task, blank: Explanation, journal: Journal) -> list[WrittenDraft]:
    journal.channel = channel
    return Investigation(task, blank, journal).run()


def _with_reproducer(found: Explanation, drafts: list[WrittenDraft], child: Isolated, out: Path) -> Explanation:
    """Keep the first draft that fails, in a process that has never seen the model."""
    for draft in drafts:
        print(f"--- running the reproducer's draft {draft.folder.name}")
        if reproducer.fails(draft.folder / SCRIPT, draft.fault, child):
            for name in (SCRIPT, DATA, GRAPH):
                if (draft.folder / name).exists():
                    shutil.copyfile(draft.folder / name, out / name)
            kept = {"reproducer": str(out / SCRIPT), "reproducer_needs": draft.needs}
            return found.model_copy(update=kept).noted(draft.note)
    return found.noted(
        "there is no reproducer: no script of this part fails by itself. The fault may need a hook, "
        "or something else that the model's file sets up"
    )
