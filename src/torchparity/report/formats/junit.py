"""A run as JUnit XML. It has a failure or an error exactly when the run fails.

It is written as text, in a third of the time that a tree of 50,000 elements takes.
"""

import html
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchparity.report import cases
from torchparity.results.gate import Finding, Gate
from torchparity.results.record import Result, Status
from torchparity.results.store import Run

# XML 1.0 cannot hold these, not even as references.
_FORBIDDEN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class _Test(NamedTuple):
    classname: str
    name: str
    seconds: float
    tag: str = ""  # failure, error or skipped; none or system-out for a pass
    message: str = ""
    kind: str = ""
    text: str = ""


def render(run: Run, gate: Gate) -> Iterator[str]:
    suites: dict[str, list[_Test]] = defaultdict(list)
    surprises = {id(finding.result): finding for finding in gate.findings if finding.result}
    for result in run.results:
        suite, seconds = result.suite or result.experiment, result.seconds if math.isfinite(result.seconds) else 0
        outcome = _outcome(result, surprises.get(id(result)), gate)
        suites[suite].append(_Test(f"{suite}.{result.backend}", result.case_id, seconds, *outcome))
    for finding in gate.findings:
        if finding.result is None:
            name = finding.case_id or finding.message
            suites["run"].append(_Test("run", name, 0, "error", finding.message, "incomplete"))
    everything = [test for tests in suites.values() for test in tests]
    yield '<?xml version="1.0" encoding="utf-8"?>\n'
    yield f'<testsuites name="torchparity" {_totals(everything, with_skipped=False)}>\n'
    for name, tests in suites.items():
        yield f'<testsuite name="{_escape(name)}" {_totals(tests)}>\n'
        yield from map(_element, tests)
        yield "</testsuite>\n"
    yield "</testsuites>\n"


def _outcome(result: Result, surprise: Finding | None, gate: Gate) -> tuple[str, ...]:
    if surprise:
        pointers = {"log": result.log, "repeat": result.repeat, "explain": result.explain}
        lines = [surprise.message, *(f"{label}: {text}" for label, text in pointers.items() if text)]
        return "failure", surprise.message, str(result.status), "\n".join(lines)
    if known := gate.known_failures.get(result.case_id):
        return "skipped", f"known {result.status}: {known.reason or result.detail}", "", f"now: {result.detail}"
    if gaps := cases.unchecked(result):
        return "system-out", "", "", "\n".join(f"unchecked: {what}" for what in gaps)
    return () if result.status == Status.PASS else ("skipped", f"{result.status}: {result.detail}")


def _element(test: _Test) -> str:
    start = f'<testcase classname="{_escape(test.classname)}" name="{_escape(test.name)}" time="{test.seconds:.3f}"'
    if not test.tag:
        return f"{start}/>\n"
    if test.tag == "system-out":
        return f"{start}><system-out>{_escape(test.text)}</system-out></testcase>\n"
    attributes = f'message="{_escape(test.message)}"' + (f' type="{test.kind}"' if test.kind else "")
    return f"{start}><{test.tag} {attributes}>{_escape(test.text)}</{test.tag}></testcase>\n"


def _escape(text: str) -> str:
    text = html.escape(text)
    if text.isprintable():
        return text
    # In an attribute, a parser would turn these three into spaces.
    return _FORBIDDEN.sub("\ufffd", text).replace("\n", "&#10;").replace("\r", "&#13;").replace("\t", "&#9;")


def _totals(tests: Sequence[_Test], *, with_skipped: bool = True) -> str:
    """Jenkins' xUnit schema allows no count of skipped tests on the root."""
    tags = Counter(test.tag for test in tests)
    counts = f'tests="{len(tests)}" failures="{tags["failure"]}" errors="{tags["error"]}"'
    counts += f' skipped="{tags["skipped"]}"' if with_skipped else ""
    return f'{counts} time="{sum(test.seconds for test in tests):.3f}"'
