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
# The rows are of float32, whichever precision OpenVINO would pick on this processor.
CONFIG = """
    [tool.torchparity.backends.openvino]
    base = "openvino"
    properties = { INFERENCE_PRECISION_HINT = "f32" }
"""


def group(row):
    """The rows of a group come from one run. Compiling is slow, so inductor's rows that pass are nightly."""
    is_nightly = "inductor" in row["backend"] and row["status"] != "fail_accuracy"
    return row["flag"], "onnx" if row["backend"].endswith("onnx") else row["backend"], is_nightly


def marks(row):
    return [pytest.mark.nightly] * group(row)[-1] + [pytest.mark.needs("g++")] * ("inductor" in row["backend"])


@pytest.fixture(scope="module")
def results(module_cli):
    module_cli.write("pyproject.toml", CONFIG)

    @functools.cache
    def run(key):
        rows = [row for row in ROWS if group(row) == key]
        targets = sorted({f"{FAULTS / row['file']}:build" for row in rows})
        backends = sorted({f"--backend={row['backend']}" for row in rows})
        # Measuring coverage doubles the time, and the conformance shards cover these back ends.
        env = {"COVERAGE_PROCESS_CONFIG": ""} if key[1] in ("onnx", "inductor") else {}
        module_cli("check", *targets, *backends, *key[0].split(), "--out", "out", env=env)
        return {
            (r["model"].removeprefix(f"{FAULTS}/").partition(":")[0], r["backend"]): r
            for r in module_cli.results("out")
        }

    return run


def gradients_differ(model, args):
    eager, compiled = (torch.autograd.grad(call(*args).sum(), args) for call in (model, torch.compile(model)))
    return not all(torch.allclose(a, b, atol=1e-3) for a, b in zip(eager, compiled, strict=True))


def differs_channels_last(model, args):
    image = args[0].contiguous(memory_format=torch.channels_last)
    return not torch.allclose(model(image), torch.compile(model)(image))


# These faults of inductor depend on the processor's vector instructions. Each function shows one without torchparity.
BY_PROCESSOR = {"amin_of_atan2_gradient.py": gradients_differ, "conditions/darkest_band.py": differs_channels_last}


@pytest.mark.parametrize(
    "row",
    [pytest.param(row, marks=marks(row)) for row in ROWS],
    ids=lambda row: f"{row['file']}-{row['backend']}{row['flag']}",
)
def test_fault(results, row):
    result = results(group(row))[row["file"], row["backend"]]
    shows = BY_PROCESSOR.get(row["file"]) if row["backend"] == "inductor" else None
    is_missed = result["status"] == "pass" != row["status"]
    if shows and is_missed and not shows(*runpy.run_path(str(FAULTS / row["file"]))["build"]()):
        pytest.skip("this processor does not show the fault")
    assert result["status"] == row["status"], result["detail"]
    if row["status"] != "pass":
        assert result["detail"] and f"--backend {row['backend']}" in result["repeat"]
        assert set(row["flag"].split()) <= set(result["repeat"].split())
