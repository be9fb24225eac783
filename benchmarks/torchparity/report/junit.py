"""A run as JUnit XML. It has a failure or an error exactly when the run is red."""

import math
import re
from collections import Counter, defaultdict
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from torchparity.results.gate import Finding, Gate
from torchparity.results.record import Result, Status
from torchparity.results.store import Run

# XML 1.0 cannot hold these, not even as references.
_FORBIDDEN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def render(run: Run, gate: Gate) -> str:
    root = Element("testsuites", name="torchparity")
    suites: dict[str, Element] = defaultdict(lambda: SubElement(root, "testsuite"))
    surprises = {id(finding.result): finding for finding in gate.findings if finding.result}
    for result in run.results:
        suite = result.suite or result.experiment
        seconds = f"{result.seconds if math.isfinite(result.seconds) else 0:.3f}"
        case = SubElement(
            suites[suite], "testcase", classname=f"{suite}.{result.backend}", name=result.case_id, time=seconds
        )
        _outcome(case, result, surprises.get(id(result)), gate)
    for finding in gate.findings:
        if finding.result is None:
            case = SubElement(suites["run"], "testcase", classname="run", name=finding.case_id or finding.message)
            SubElement(case, "error", message=finding.message, type="incomplete")
    for name, element in suites.items():
        element.attrib = {"name": name} | _totals(element)
    root.attrib |= _totals(root)
    text = ElementTree.tostring(root, encoding="unicode").replace("<testcase ", "\n<testcase ")
    return '<?xml version="1.0" encoding="utf-8"?>\n' + _FORBIDDEN.sub("\ufffd", text) + "\n"


def _outcome(case: Element, result: Result, surprise: Finding | None, gate: Gate) -> None:
    if surprise:
        pointers = {"log": result.log, "repeat": result.repeat, "explain": result.explain}
        lines = [surprise.message, *(f"{label}: {text}" for label, text in pointers.items() if text)]
        SubElement(case, "failure", message=surprise.message, type=result.status.value).text = "\n".join(lines)
    elif known := gate.known_failures.get(result.case_id):
        SubElement(case, "skipped", message=f"known {result.status}: {known.reason or result.detail}")
    elif result.status != Status.PASS:
        SubElement(case, "skipped", message=f"{result.status}: {result.detail}")


def _totals(parent: Element) -> dict[str, str]:
    tags = Counter(element.tag for element in parent.iter())
    names = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    seconds = sum(float(case.get("time", 0)) for case in parent.iter("testcase"))
    return {name: str(tags[tag]) for name, tag in names.items()} | {"time": f"{seconds:.3f}"}
