"""The worker of ``explain``. It never loads the model, so each of its children starts clean."""

import shutil
import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from torchparity.backends.diagnosis import FaultStage
from torchparity.results.failure import CaseFailed
from torchparity.results.record import Stage, Status
from torchparity.runner import machine
from torchparity.runner.channel import Channel, Task
from torchparity.runner.forkserver import CopyOfThisProcess
from torchparity.runner.isolated import Isolated
from torchparity.workflows.explain.cause import WrittenDraft
from torchparity.workflows.explain.investigation import Investigation
from torchparity.workflows.explain.journal import Journal
from torchparity.workflows.explain.parts import WHOLE
from torchparity.workflows.explain.record import (
    DATA,
    EXAMPLE_DATA,
    GRAPH,
    SCRIPT,
    TEST,
    TEST_DATA,
    WORKAROUND,
    Explanation,
)
from torchparity.workflows.explain.scripts import reproducer

_IRRELEVANT_PACKAGES = ("torchparity", "accelerate", "datasets")
_LOCATED: list[Investigation] = []  # In the child that searches, what it keeps from its first call for its second.


def run(task: Task, channel: Channel) -> None:
    case, journal = task.cases[0], Journal()
    channel.working_on([case])
    packages = machine.environment(task.threads).packages
    versions = {name: version for name, version in packages.items() if name not in _IRRELEVANT_PACKAGES}
    blank = Explanation(case_id=case.case_id, versions=versions)
    blank.write(task.out)
    searcher = Isolated(CopyOfThisProcess(task.scratch), on_note=journal.put, on_output=_log)
    with closing(searcher), closing(Isolated(CopyOfThisProcess(task.scratch), on_output=_log)) as scripts:
        try:
            failing = _keep_reproducer(_search(searcher, _locate, task, blank, journal), scripts, task.out)
            _keep_test(_search(searcher, _work_around, task, blank, journal), failing, scripts, task.out)
        except CaseFailed as death:
            found = Explanation.read(task.out).noted(f"the search was not finished: {death.detail}; the log says why")
        else:
            found = Explanation.read(task.out).model_copy(update={"complete": True})
    found.write(task.out)
    if whole := journal.outcomes.get(WHOLE):
        channel.deliver(case.result(whole.status, whole.stage, whole.detail))
    else:
        channel.deliver(case.result(Status.CRASH, Stage.LOAD, found.notes[-1]))


def _log(printed: bytes) -> None:
    sys.stdout.buffer.write(printed)


def _search(
    child: Isolated, step: Callable[..., list[WrittenDraft]], task: Task, blank: Explanation, journal: Journal
) -> list[WrittenDraft]:
    """Start again after each check that kills the child."""
    while True:
        try:
            return list(child.call(step, task, blank, journal))
        except CaseFailed as death:
            if not journal.record_death(death):
                raise


def _locate(channel: Channel, task: Task, blank: Explanation, journal: Journal) -> list[WrittenDraft]:
    journal.channel = channel
    _LOCATED[:] = [Investigation(task, blank, journal)]
    return _LOCATED[0].run()


def _work_around(channel: Channel, task: Task, blank: Explanation, journal: Journal) -> list[WrittenDraft]:
    if not _LOCATED:  # The child that located the fault has died since.
        _locate(channel, task, Explanation.read(task.out), journal)
    return _LOCATED[0].find_workaround()


def _keep_reproducer(drafts: list[WrittenDraft], child: Isolated, out: Path) -> WrittenDraft | None:
    """Keep the first draft that fails, in a process that has never seen the model."""
    found = Explanation.read(out)
    draft = next((each for each in drafts if _fails(each, child)), None)
    if draft:
        _copy(draft.folder, out, SCRIPT, DATA, GRAPH)
        kept = {"reproducer": str(out / SCRIPT), "reproducer_needs": draft.needs}
        found.model_copy(update=kept).noted(draft.note).write(out)
    elif found.stage not in (None, FaultStage.HALF_PRECISION) and not found.workaround:
        found.noted(
            "there is no reproducer: no script of this part fails by itself. The fault may need a hook, "
            "or something else that the model's file sets up"
        ).write(out)
    return draft


def _keep_test(drafts: list[WrittenDraft], failing: WrittenDraft | None, child: Isolated, out: Path) -> None:
    """Keep the first script that passes with the workaround, and whose twin fails without it."""
    found = Explanation.read(out)
    for draft in drafts:
        _copy(out, draft.folder, WORKAROUND, EXAMPLE_DATA)
        print(f"--- running the workaround's test in {draft.folder.name}")
        if (draft == failing or _fails(draft, child)) and reproducer.passes(draft.folder / TEST, child):
            assert found.workaround
            _copy(draft.folder, out, TEST, TEST_DATA)
            tested = found.workaround.model_copy(update={"test": str(out / TEST)})
            found.model_copy(update={"workaround": tested}).write(out)
            return


def _fails(draft: WrittenDraft, child: Isolated) -> bool:
    print(f"--- running the reproducer in {draft.folder.name}")
    return reproducer.fails(draft.folder / SCRIPT, draft.fault, child)


def _copy(source: Path, target: Path, *names: str) -> None:
    for name in names:
        if (source / name).exists():
            shutil.copyfile(source / name, target / name)
