"""Real faults of the exporters, ONNX Runtime and inductor, and controls that must pass."""

import csv
import functools
import runpy
from pathlib import Path

import pytest
import torch

from torchparity.results.expectations import Expectation
from torchparity.runner import machine

FAULTS = Path(__file__).parents[1] / "faults"
HERE = machine.environment(threads=1)
ROWS = [
    row | {"file": str((table.parent / row["file"]).relative_to(FAULTS))}
    for table in sorted(FAULTS.rglob("expected.csv"))
    for row in csv.DictReader(table.read_text().splitlines())
    if Expectation("", versions=row.get("versions", ""), processor=row.get("processor", "")).holds_in(HERE)
]


def group(row):
    """The rows of a group come from one run. A package takes a quarter of a minute to build, so most are nightly."""
    is_nightly = row["backend"] == "aot-inductor" and row["status"] != "fail_accuracy"
    return row["flag"], "onnx" if row["backend"].endswith("onnx") else row["backend"], is_nightly


def marks(row):
    return [pytest.mark.nightly] * group(row)[-1] + [pytest.mark.needs("g++")] * ("inductor" in row["backend"])


@pytest.fixture(scope="module")
def results(module_cli):
    @functools.cache
    def run(key):
        rows = [row for row in ROWS if group(row) == key]
        targets = sorted({f"{FAULTS / row['file']}:build" for row in rows})
        backends = sorted({f"--backend={row['backend']}" for row in rows})
        module_cli("check", *targets, *backends, *key[0].split(), "--out", "out")
        return {
            (r["model"].removeprefix(f"{FAULTS}/").partition(":")[0], r["backend"]): r
            for r in module_cli.results("out")
        }

    return run


def gradients_really_differ(file):
    """Without torchparity. The gradient fault depends on the processor's vector instructions."""
    model, args = runpy.run_path(str(FAULTS / file))["build"]()
    eager, compiled = (torch.autograd.grad(call(*args).sum(), args) for call in (model, torch.compile(model)))
    return not all(torch.allclose(a, b, atol=1e-3) for a, b in zip(eager, compiled, strict=True))


@pytest.mark.parametrize(
    "row",
    [pytest.param(row, marks=marks(row)) for row in ROWS],
    ids=lambda row: f"{row['file']}-{row['backend']}{row['flag']}",
)
def test_fault(results, row):
    result = results(group(row))[row["file"], row["backend"]]
    if row["flag"] == "--training" and result["status"] == "pass" and not gradients_really_differ(row["file"]):
        pytest.skip("this processor does not show the fault")
    assert result["status"] == row["status"], result["detail"]
    if row["status"] != "pass":
        assert (
            result["detail"] and f"--backend {row['backend']}" in result["repeat"] and row["flag"] in result["repeat"]
        )
