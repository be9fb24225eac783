"""The back ends that begin with torch.export."""

import sys

import pytest
import torch
from torch import nn, randn

from torchparity import Axis, Target
from torchparity.backends import openvino, registry
from torchparity.common.errors import UsageError


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x, unused, *, batch):
        return {"scores": self.layer(x) * batch["scale"], "best": x.argmax(1), "rows": x.shape[0]}


@pytest.mark.parametrize(
    "backend", ["export", pytest.param("aot-inductor", marks=pytest.mark.needs("g++")), "openvino"]
)
def test_nested_arguments_pass_at_several_sizes(check, backend, tmp_path):
    axes = [Axis("rows", {"x": 0}, max=9)]
    outcome = check(
        Target(Mixed(), (randn(3, 4), randn(2)), {"batch": {"scale": randn(4)}}, dynamic_axes=axes), backend=backend
    )
    assert (outcome.status, sorted(outcome.accuracy.dynamic_axes["rows"])) == ("pass", [*range(1, 10)]), outcome.detail
    files = list((tmp_path / "export").iterdir())
    assert files and all(path.stat().st_size for path in files)


def test_an_exported_program_writes_to_its_arguments_as_eager_does(check):
    outcome = check(lambda x: x.mul_(2).sum(), randn(5), backend="export")
    assert (outcome.status, outcome.accuracy.outputs) == ("pass", 2)


def test_openvino_is_fed_by_name_where_it_drops_an_input(check):
    assert check(lambda saved, x: saved.copy_(x) + 1, randn(5), randn(5), backend="openvino").status == "pass"


def test_openvino_names_the_operator_that_it_lacks(check):
    outcome = check(torch.special.bessel_j0, randn(5), backend="openvino")
    assert outcome.cause.lacking == "OpenVINO has no conversion of aten.special_bessel_j0.default"


def test_openvino_sends_no_usage_statistics(check):
    assert check(torch.relu, randn(5), backend="openvino").status == "pass"
    assert openvino.runtime() and not [name for name in sys.modules if name.startswith("openvino_telemetry")]


def test_without_openvino_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(UsageError, match=r"pip install '\.\[openvino\]'"):
        registry.create("openvino").validate_for("cpu")


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.nightly)])
def test_a_program_with_a_condition_on_its_sizes_runs(check, strict):
    class Pairs(torch.nn.Module):
        def forward(self, x):
            return x.reshape(-1, 2).sum(0)

    axes = [Axis("columns", {"x": 1}, sizes=[8])]
    target = Target(Pairs(), (randn(4, 6),), more_inputs=[(randn(4, 8),)], dynamic_axes=axes, probes=False)
    outcome = check(target, backend=registry.create("export", strict=strict))
    assert outcome.status == "pass", outcome.detail
