"""Record what shards are balanced by, from the folders of finished runs.

Models go to catalogues/costs.json, operators to their table, and tests to ci/durations. The figures are processor
seconds, which a busy machine does not stretch. Give it runs of both exporters for accuracy, and the shard sessions.
"""

import argparse
import json
import shlex
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import update_operator_table
from torchparity.backends.registry import EXPORTERS
from torchparity.common.files import write_text
from torchparity.models import loading
from torchparity.models.case_options import CaseOptions
from torchparity.models.suites import catalogue, catalogue_suite, operator_table
from torchparity.models.suites import registry as suites
from torchparity.results import store
from torchparity.results.record import Result, Status

DURATIONS = Path(__file__).parents[1] / "ci" / "durations"


def _update_json(path: Path, new: dict[str, Any]) -> None:
    old = json.loads(path.read_text()) if path.exists() else {}
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted((old | new).items())]
    write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")


def _seconds(result: Result) -> float:
    return result.cpu_seconds or result.seconds  # A worker that crashed could not say.


def record_models(results: list[Result]) -> None:
    seconds: dict[tuple[str, str, bool], float] = defaultdict(float)
    for result in results:
        seconds[result.suite or "", result.model, "reduced" in result.variant] += _seconds(result)
    costs: dict[str, Any] = {}
    for (suite, model, reduced), total in seconds.items():
        parameters = loading.count_parameters(catalogue.entries(suite)[model], CaseOptions(reduced=reduced))
        costs[catalogue_suite.cost_key(suite, model, reduced)] = {"seconds": round(total, 1), "parameters": parameters}
    _update_json(catalogue_suite.COSTS, costs)


def record_operators(results: list[Result]) -> None:
    seconds: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for result in results:
        seconds[result.model][result.dtype] += _seconds(result)
    table = dict(operator_table.table())
    for name, by_dtype in seconds.items():
        table[name] = table[name].model_copy(update={"seconds": round(statistics.fmean(by_dtype.values()), 1)})
    update_operator_table.write(table)


def record_tests(results: list[Result]) -> None:
    durations = {shlex.split(result.repeat)[-1]: round(_seconds(result), 2) for result in results}
    for folder in ("onnx", "inductor"):
        if own := {test: value for test, value in durations.items() if test.startswith(f"tests/{folder}/")}:
            _update_json(DURATIONS / f"{folder}.json", own)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    runs = [store.load(folder) for folder in parser.parse_args().folders]
    record_tests([result for run in runs if run.plan and run.plan.experiment == "tests" for result in run.results])
    benched = {r.case_id: r for run in runs if run.plan and run.plan.experiment == "bench" for r in run.results}
    ran = [result for result in benched.values() if result.status != Status.SKIPPED]
    usable = [result for result in ran if result.backend in EXPORTERS and result.scenario == "accuracy"]
    record_models([result for result in usable if isinstance(suites.get(result.suite), catalogue_suite.CatalogueSuite)])
    record_operators([result for result in usable if result.suite == "operators"])


if __name__ == "__main__":
    main()
