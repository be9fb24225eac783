"""Running a case of ``fuzz``: a part of the search, or the confirmation of one finding."""

import itertools
from collections.abc import Iterator
from contextlib import closing

import torch

from torchparity.backends import registry
from torchparity.hardware import devices
from torchparity.results.record import Case, Result, Stage, Status
from torchparity.runner.channel import Channel, Task
from torchparity.workflows.fuzz import plan, write_up
from torchparity.workflows.fuzz.checker import Checker
from torchparity.workflows.fuzz.knowledge import Knowledge
from torchparity.workflows.fuzz.plan import Settings
from torchparity.workflows.fuzz.programs.program import RUN_LENGTH
from torchparity.workflows.fuzz.search import Search


def preflight(task: Task) -> dict[str, str | int]:
    settings = Settings.model_validate(task.settings)
    facts = devices.check(task.device)
    registry.preflight(settings.backend, torch.device(task.device), settings.backend_names)
    return facts


def run(task: Task, channel: Channel) -> None:
    settings, (case,) = Settings.model_validate(task.settings), task.cases
    torch.set_num_threads(1)  # This process forks, which a pool of threads would not survive.
    channel.working_on([case])
    channel.stage(Stage.LOAD)
    checker = Checker(settings.backend.resolve(), task.scratch, task.device, timeout=settings.timeout)
    with closing(checker):
        if plan.is_finding(case):
            checker.child.on_stage = channel.stage
            channel.deliver(write_up.confirm(case, checker, settings, task))
        else:
            channel.deliver(_search(case, checker, settings, task, channel))


def _batches(case: Case, settings: Settings) -> Iterator[list[int]]:
    """The numbers of the case's programs, in batches that never span two runs of like programs."""
    numbers: Iterator[int]
    if settings.seconds is None:
        numbers = iter(range(int(case.variant["start"]), int(case.variant["stop"])))
    else:
        stream, streams = int(case.variant["stream"]), int(case.variant["streams"])
        runs = (turn * streams + (stream + turn) % streams for turn in itertools.count())
        numbers = (settings.first + run * RUN_LENGTH + offset for run in runs for offset in range(RUN_LENGTH))
    return (list(batch) for _, batch in itertools.groupby(numbers, key=lambda number: number // RUN_LENGTH))


def _search(case: Case, checker: Checker, settings: Settings, task: Task, channel: Channel) -> Result:
    start = channel.clock()

    def is_late() -> bool:
        # The limit waits for a first checked program, so that even a short search checks something.
        has_begun = search.counts["checked"] or search.counts["generated"] > 2 * RUN_LENGTH
        return settings.seconds is not None and bool(has_begun) and channel.clock() - start > settings.seconds

    search = Search(checker, Knowledge(task.scratch.parent / "fuzz.jsonl"), settings.seed, is_late)
    for numbers in _batches(case, settings):
        if is_late():
            break
        channel.stage(Stage.RUN, f"{search.counts['checked']} programs checked, {len(search.findings)} wrong")
        search.run(numbers)
    data = search.record().model_copy(update={"seconds": round(channel.clock() - start, 2)})
    if not data.checked:
        why = search.last_problem or next(
            (each.error for each in data.refusals), "all were left out for known failures"
        )
        status = Status.INCONCLUSIVE if search.last_problem or data.refusals else Status.SKIPPED
        return case.result(status, Stage.COMPARE, f"no program could be checked: {why}", data=data)
    own_cases = (
        f"; each of the causes of {len(data.findings)} that failed is a case of its own" if data.findings else ""
    )
    return case.result(Status.PASS, Stage.COMPARE, f"{data.checked} programs checked{own_cases}", data=data)
