"""Real faults of the exporters, ONNX Runtime and inductor, and controls that must pass."""

import csv
import functools
import runpy
from pathlib import Path

import pytest
import torch

FAULTS = Path(__file__).parents[1] / "faults"
ROWS = list(csv.DictReader((FAULTS / "expected.csv").read_text().splitlines()))


@pytest.fixture(scope="module")
def results(module_cli):
    @functools.cache
    def run(flag, is_inductor):
        rows = [row for row in ROWS if row["flag"] == flag and (row["backend"] == "inductor") == is_inductor]
        targets = sorted({f"{FAULTS / row['file']}:build" for row in rows})
        backends = sorted({f"--backend={row['backend']}" for row in rows})
        module_cli("check", *targets, *backends, *filter(None, [flag]), "--out", "out")
        return {(Path(r["model"]).name.partition(":")[0], r["backend"]): r for r in module_cli.results("out")}

    return run


def gradients_really_differ(file):
    """Without torchparity. The gradient fault depends on the processor's vector instructions."""
    model, args = runpy.run_path(str(FAULTS / file))["build"]()
    eager, compiled = (torch.autograd.grad(call(*args).sum(), args) for call in (model, torch.compile(model)))
    return not all(torch.allclose(a, b, atol=1e-3) for a, b in zip(eager, compiled, strict=True))


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row['file']}-{row['backend']}")
def test_fault(results, row):
    result = results(row["flag"], row["backend"] == "inductor")[row["file"], row["backend"]]
    if row["flag"] == "--training" and result["status"] == "pass" and not gradients_really_differ(row["file"]):
        pytest.skip("this processor does not show the fault")
    assert result["status"] == row["status"], result["detail"]
    if row["status"] != "pass":
        assert (
            result["detail"] and f"--backend {row['backend']}" in result["repeat"] and row["flag"] in result["repeat"]
        )
