import random

import pytest
import torch
from torch import nn

from torchparity import Target
from torchparity.backends import registry
from torchparity.backends.diagnosis import fewest_that_cure
from torchparity.backends.workaround import Change
from torchparity.check.pipeline import run_check
from torchparity.check.workspace import Workspace
from torchparity.common.errors import UsageError
from torchparity.models.case_options import CaseOptions

POOL = "def rewrite(model):\n    model[0].forward = lambda x: torch.nn.functional.avg_pool2d(x, 2) * {}"


def with_file(tmp_path, text, base="torchscript-onnx"):
    (tmp_path / "workaround.py").write_text(f"import torch\n{text}\n")
    return registry.create(base, workaround=str(tmp_path / "workaround.py"))


@pytest.mark.parametrize(("factor", "status"), [(4, "pass"), (3, "fail_accuracy")])
@pytest.mark.parametrize("base", ["torchscript-onnx", "eager"])
def test_a_rewrite_is_compared_with_the_original_and_leaves_it_as_it_was(tmp_path, base, factor, status):
    model = nn.Sequential(nn.AvgPool2d(2, divisor_override=1), nn.Tanh())
    backend, target = with_file(tmp_path, POOL.format(factor), base), Target(model, (torch.randn(1, 2, 4, 4) / 8,))
    assert run_check(target, backend, CaseOptions(), Workspace(tmp_path / "check", 1)).status == status
    assert "forward" not in vars(model[0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "defines none of"),
        ("FORMAT = 2\nSETTINGS = {}", "has format 2"),
        ("SETTINGS = {'tolerance': {'relative': 0.5, 'reason': 'x'}}", "cannot set tolerance"),
        ("SETTINGS = {'fullgraph': True}", "fullgraph on torchscript-onnx"),
        ("SETTINGS = 3", "must be a dict"),
        ("rewrite = 3", "is no function"),
        ("raise KeyError('x')", "cannot load the workaround"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        with_file(tmp_path, text).with_workaround()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def rewrite(model): return torch.nn.Tanh()", "returned another model"),
        ("def rewrite(model): type(model).forward = lambda self, x: x", "replaces Clipped.forward"),
        ("SETTINGS = {}\ntorch.clip = lambda x, low, high: x", "replaces torch.clip"),
        ("DYNAMIC_AXES = {'y': {0: 'batch'}}", "unknown tensor input 'y'"),
        ("DYNAMIC_AXES = {'x': {2: 'batch'}}", "x has 2 dimensions"),
    ],
)
def test_a_file_that_is_ignored_or_changes_the_reference_does_not_pass(tmp_path, monkeypatch, text, message):
    class Clipped(nn.Module):
        def forward(self, x):
            return torch.clip(x, -2, 2)

    monkeypatch.setattr(torch, "clip", torch.clip)
    target = Target(Clipped(), (torch.rand(2, 4),))
    outcome = run_check(target, with_file(tmp_path, text), CaseOptions(), Workspace(tmp_path / "check", 1))
    assert outcome.status == "fail_to_run" and message in outcome.detail


def test_a_repair_is_not_dropped_by_a_back_end_that_writes_no_onnx(tmp_path):
    with pytest.raises(UsageError, match="writes none"):
        with_file(tmp_path, "def repair(path): pass", "export").with_workaround()


def test_a_name_of_the_users_stays_text_in_the_file():
    names = {"__name__": "workaround"}
    exec(Change('edit """ and \\N', ["x = 1"]).source(), names)
    assert names["__doc__"].startswith('Edit """ and \\N.')


def test_the_fewest_switches_are_exactly_those_that_are_needed():
    for seed in range(200):
        draw = random.Random(seed)
        switches = [str(number) for number in range(draw.randint(1, 40))]
        needed = set(draw.sample(switches, min(len(switches), draw.randint(1, 3))))
        assert set(fewest_that_cure(switches, needed.issubset)) == needed
    assert fewest_that_cure(["a"], lambda some: False) == []
