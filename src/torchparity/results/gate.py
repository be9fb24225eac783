"""Whether a run passes, given its plan and its expectations."""

from collections import Counter
from dataclasses import dataclass

from torchparity.results import expectations_file, folders, signature
from torchparity.results.expectations import Expectation, Expectations
from torchparity.results.record import Result, Status
from torchparity.results.store import Run


@dataclass(frozen=True)
class Finding:
    """One reason why a run fails. It has a result unless it is about a missing case or the whole run."""

    message: str
    case_id: str = ""
    result: Result | None = None

    @property
    def cause(self) -> tuple[str, str]:
        """The same for a performance case that only repeats its accuracy case's failure."""
        return self.case_id.replace("/performance/", "/accuracy/"), self.message


@dataclass(frozen=True)
class Gate:
    findings: list[Finding]
    known_failures: dict[str, Expectation]  # by case id

    @property
    def passed(self) -> bool:
        return not self.findings

    @property
    def exit_code(self) -> int:
        return 0 if self.passed else 1


def surprise(result: Result, expected: Expectation | None) -> str | None:
    """Why a result is not as expected, or None when it is."""
    got = f"{result.status} at {result.stage}" if result.status.is_failure else str(result.status)
    detail = f": {result.detail}" if result.detail else ""
    if expected is None or (expected.imported_from and result.status == Status.SKIPPED):
        return got + detail if result.status.is_failure else None
    if expected.imported_from and _fits_imported(result, expected):
        return None
    wanted = f"{expected.status} at {expected.stage}" if expected.stage else str(expected.status)
    if result.status == Status.PASS and expected.status != Status.PASS:
        return f"unexpected pass (expected {wanted}); if it is fixed, record that with --update-expected"
    if result.status != expected.status or (result.status.is_failure and expected.stage not in (None, result.stage)):
        return f"{got} (expected {wanted}){detail}"
    if result.cause and (news := signature.news(expected.signature, result.cause.signature)):
        return f"{got}, but not as recorded (new: {'; '.join(news[:4])}){detail}"
    if (
        not expected.imported_from
        and expected.graph_breaks is not None
        and (result.graph_breaks or 0) > expected.graph_breaks
    ):
        return f"{result.graph_breaks} graph break(s), expected at most {expected.graph_breaks}"
    return None


def _fits_imported(result: Result, expected: Expectation) -> bool:
    """Another runner's row says that a model passed there, failed there, or was not checked there.

    Its models have other weights and inputs, so a pass here is no news. A wrong answer is, unless the row expects one.
    """
    if result.status == Status.FAIL_ACCURACY:
        return expected.status in (Status.FAIL_ACCURACY, Status.SKIPPED)
    return result.status == Status.PASS or expected.status != Status.PASS


def incomplete(run: Run) -> list[Finding]:
    """The one check that every planned case has exactly one result."""
    counts = Counter(result.case_id for result in run.results)
    findings = [Finding(f"doubled: {n} results for one case", id_) for id_, n in counts.items() if n > 1]
    if run.plan:
        planned = dict.fromkeys(run.plan.own_ids)
        findings += [
            Finding("missing: planned, but has no result. If its run was cut short, --resume runs it", id_)
            for id_ in planned
            if id_ not in counts
        ]
        findings += [Finding("unplanned: has a result, but no plan", id_) for id_ in counts if id_ not in planned]
    return findings


def stored_expectations(run: Run) -> Expectations:
    """The expectations that the run was made with."""
    path = run.folder / folders.EXPECTED
    return expectations_file.read(path) if path.exists() else Expectations()


def store_expectations(run: Run, known: Expectations) -> Expectations:
    """Keep those that hold for the run with it, so that `report` and `merge` reach the same verdict."""
    planned, own = (run.plan.cases, set(run.plan.own_ids)) if run.plan else ([], set())
    known = known.about([*(case for case in planned if case.case_id in own), *run.results], run.environment)
    if len(known):
        folders.claim(run.folder, [folders.EXPECTED])
        expectations_file.write(run.folder / folders.EXPECTED, known)
    elif folders.EXPECTED in folders.owned(run.folder):
        (run.folder / folders.EXPECTED).unlink(missing_ok=True)
    return known


def judge(run: Run, known: Expectations | None = None) -> Gate:
    known = stored_expectations(run) if known is None else known
    findings = [Finding(problem) for problem in run.problems]
    known_failures = {}
    for result in run.results:
        expected = known.find(result, run.environment)
        if message := surprise(result, expected):
            findings.append(Finding(message, result.case_id, result))
        elif expected and result.status.is_failure:
            known_failures[result.case_id] = expected
    findings += incomplete(run)
    # With more shards than jobs, some shards are rightly empty; the merge judges the whole.
    empty_shard = run.plan is not None and run.plan.selected == []
    if not findings and not empty_shard and all(r.status == Status.SKIPPED for r in run.results):
        findings.append(Finding("nothing was checked: " + ("every case was skipped" if run.results else "no results")))
    return Gate(findings, known_failures)
