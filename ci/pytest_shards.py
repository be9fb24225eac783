"""A pytest plugin: split tests into shards, and store them as a run, for ``torchparity merge`` to check as complete."""

import json
import os
import shlex
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from torchparity.cli import running
from torchparity.common.errors import UsageError
from torchparity.common.files import write_text
from torchparity.results import expectations_file, folders, gate, store
from torchparity.results.expectations import Expectations
from torchparity.results.plan import Plan
from torchparity.results.record import Case, Result, Stage, Status
from torchparity.runner import machine
from torchparity.runner.jobs import balance, parse_shard

EXPECTED = Path(__file__).with_name("expected")
RESULT_PROPERTY = "torchparity_result"
_WORKER_BYTES = 5 * 2**29  # of one process of pytest, with its fork server and what its tests start


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("torchparity")
    group.addoption("--out", type=Path, metavar="DIR", help="Store the plan and the results here.")
    group.addoption("--shard", metavar="I/N", help="Run the I-th of N parts, balanced by --durations-path.")
    group.addoption("--durations-path", type=Path, metavar="FILE", help="Recorded seconds, by test, as JSON.")
    group.addoption("--reserve", type=float, default=0, metavar="SECONDS", help="Other work of the last shard.")
    group.addoption("--update-expected", action="store_true", help="Rewrite the rows of ci/expected that ran.")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "case(case): the torchparity case that this test's result is stored as")
    if not hasattr(config, "workerinput") and not config.option.collectonly and not config.option.help:
        config.pluginmanager.register(Recorder(config))


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers() -> Generator[None, int, int]:
    """``-n auto`` counts the host's cores, and knows nothing of memory or of a container's limits."""
    wanted = yield
    if "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ:
        return wanted
    return max(1, min(wanted, machine.cores(), machine.free_memory() // _WORKER_BYTES))


def case_of(item: pytest.Item) -> Case:
    if marker := item.get_closest_marker("case"):
        case: Case = marker.args[0]
        return case
    backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    default = "inductor" if item.nodeid.startswith("tests/inductor/") else "pytest"
    return Case(
        case_id=item.nodeid,
        experiment="tests",
        model=item.nodeid,
        backend=backend if isinstance(backend, str) else default,
    )


def expected_file(case: Case) -> Path | None:
    """Operators share their file with the nightly tier. The tests of torchparity itself have none."""
    name = case.suite or next((n for n in ("onnx", "inductor") if case.case_id.startswith(f"tests/{n}/")), None)
    return EXPECTED / f"{name}.csv" if name else None


def split(items: list[Any], durations: dict[str, float], shards: int, reserve: float) -> list[list[Any]]:
    """The tests of each shard. The last shard's other work takes part as one more test."""
    known = [durations[item.nodeid] for item in items if item.nodeid in durations]
    usual = sum(known) / len(known) if known else 1.0
    names = sorted(item.nodeid for item in items)
    *owners, busy = balance([*(durations.get(name, usual) for name in names), reserve], shards)
    owner_of = dict(zip(names, owners, strict=True))
    order = sorted(range(shards), key=lambda shard: shard == busy)
    return [[item for item in items if owner_of[item.nodeid] == shard] for shard in order]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    everything = list(items)
    try:
        shard = parse_shard(config.option.shard) if config.option.shard else None
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    if shard:
        # The durations are of one core, but the other work uses them all. Hosted runners differ in their
        # number of cores, and a split must not, so two are assumed.
        durations = json.loads(path.read_bytes()) if (path := config.option.durations_path) else {}
        items[:] = split(everything, durations, shard[1], 2 * config.option.reserve)[shard[0] - 1]
        chosen = set(items)
        config.hook.pytest_deselected(items=[item for item in everything if item not in chosen])
    is_first = getattr(config, "workerinput", {}).get("workerid", "gw0") == "gw0"
    if config.option.out and is_first and not config.option.collectonly:
        selected = [case_of(item).case_id for item in items] if shard else None
        plan = Plan(experiment="tests", cases=list(map(case_of, everything)), shard=shard, selected=selected)
        write_text(config.option.out / folders.PLAN, plan.model_dump_json() + "\n")
        run = store.Run(config.option.out, plan, machine.environment(threads=1), [])
        gate.store_expectations(run, _known(plan.cases))


def _known(cases: Iterable[Case]) -> Expectations:
    files = {path for case in cases if (path := expected_file(case)) and path.exists()}
    return Expectations(row for path in files for row in expectations_file.read(path))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Iterator[pytest.TestReport]:
    report: pytest.TestReport = yield  # type: ignore[misc, assignment]
    report.user_properties.append(("torchparity_case", case_of(item).model_dump_json()))
    return report  # type: ignore[return-value]


class Recorder:
    """In the main process: one result for each test, however it ends."""

    def __init__(self, config: pytest.Config) -> None:
        self._out: Path | None = config.option.out
        self._update: bool = config.option.update_expected
        self._reports: dict[str, list[pytest.TestReport]] = {}
        self._results: list[Result] = []
        self._held = ExitStack()
        config.add_cleanup(self._held.close)
        if self._out:
            try:
                folders.refuse_collisions(self._out, [*folders.RUN_FILES, *folders.REPORTS])
                self._held.enter_context(folders.locked(self._out))
            except UsageError as error:
                raise pytest.UsageError(str(error)) from None
            if aside := folders.move_aside(self._out):
                print(f"moved the earlier results in {self._out} to {aside}")
            store.save(store.Run(self._out, None, machine.environment(threads=1), []))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.setdefault(report.nodeid, []).append(report)
        if report.when not in ("setup", "call"):  # teardown, or the death of an xdist worker
            self._results.append(_result(self._reports.pop(report.nodeid)))
            if self._out:
                store.append(self._out, self._results[-1])

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        files = {path for result in self._results if (path := expected_file(result))}
        for path in files if self._update else ():
            own = [result for result in self._results if expected_file(result) == path]
            loaded = [result for result in own if result.status != Status.MODEL_FAIL_TO_LOAD]
            expectations_file.update(path, loaded, machine.environment(threads=1))
        if self._out and (run := store.load(self._out)).plan:
            print()
            code = running.conclude(run, running.Gating(configured=_known(run.results)))
            empty_shard = run.plan.cases and not run.plan.own_ids
            if session.exitstatus == pytest.ExitCode.OK or (
                empty_shard and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED
            ):
                session.exitstatus = code


def _result(reports: list[pytest.TestReport]) -> Result:
    properties = {key: str(value) for report in reports for key, value in report.user_properties}
    nodeid, seconds = reports[0].nodeid, round(sum(report.duration for report in reports), 3)
    more: dict[str, Any] = {"repeat": f"pytest {shlex.quote(nodeid)}", "seconds": seconds}
    if RESULT_PROPERTY in properties:
        return Result.model_validate_json(properties[RESULT_PROPERTY]).model_copy(update=more)
    unknown = Case(case_id=nodeid, experiment="tests", model=nodeid, backend="pytest")
    case = Case.model_validate_json(properties["torchparity_case"]) if "torchparity_case" in properties else unknown
    if failed := next((report for report in reports if report.failed), None):
        crash = getattr(failed.longrepr, "reprcrash", None)
        status = Status.FAIL_TO_RUN if failed.when in ("setup", "call", "teardown") else Status.CRASH
        return case.result(status, Stage.RUN, (crash.message if crash else failed.longreprtext)[:400], **more)
    if skipped := next((report for report in reports if report.skipped), None):
        reason = skipped.longrepr[2] if isinstance(skipped.longrepr, tuple) else "expected to fail"
        return case.result(Status.SKIPPED, Stage.PLAN, reason, **more)
    return case.result(Status.PASS, Stage.RUN, **more)
