"""A decision that tracing froze is flipped, or shown to be harmless, or keeps the check from passing."""

import ast
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn, randn

from torchparity import Axis, Target
from torchparity.backends import registry
from torchparity.backends.onnx.layout import outline

TRACED = "torchscript-onnx"


class Decides(nn.Module):
    """Takes token ids and floats, and negates its answer where the condition holds."""

    def __init__(self, condition):
        super().__init__()
        self.condition, self.table = condition, nn.Embedding(10, 4)

    def forward(self, ids, x):
        answer = self.table(ids % 10) + x
        return -answer if self.condition(ids, x) else answer


def target(condition, **more):
    return Target(Decides(condition), (torch.randint(100, (1, 6)), randn(6, 4)), **more)


def is_special(number):
    return number == 31_009


SPECIAL, NAMES = 31_007, {31_008: "end"}
REACHABLE = {
    "item": lambda ids, x: ids[0, -1].item() == 777,
    "a named id": lambda ids, x: int(ids[0, 0]) == SPECIAL,
    "a table": lambda ids, x: NAMES.get(ids[0, 0].item()),
    "a function": lambda ids, x: is_special(ids[0, 0].item()),
    "a list": lambda ids, x: ids[0].tolist()[2] in (40_001, 40_002),
    "in": lambda ids, x: 45_678 in ids,
    "numpy": lambda ids, x: x.detach().numpy().max() > 2000,
    "numpy, deep inside": lambda ids, x: (x * 0.01).sum(1).detach().numpy().min() > 50,
    "asarray": lambda ids, x: np.asarray(ids).min() == 30_303,
}
UNREACHABLE = {
    "a tensor": lambda ids, x: bool(x.sigmoid().max() > 2),
    "item": lambda ids, x: (ids * 2).sum().item() == 777,
    "numpy": lambda ids, x: x.sigmoid().detach().numpy().max() > 2,
    "in": lambda ids, x: 777 in ids * 2,
    "two conditions": lambda ids, x: bool(ids[0, 0] == 4711 and ids[0, 1] == 913),
    "a spread": lambda ids, x: x.sigmoid().detach().numpy().std() > 5000,
    "equal": lambda ids, x: torch.equal(ids, ids + 1),
    "allclose": lambda ids, x: torch.allclose(x.sigmoid(), x.sigmoid() + 1),
}


@pytest.mark.parametrize("name", REACHABLE)
def test_an_input_flips_it(check, name):
    outcome = check(target(REACHABLE[name]), backend=TRACED)
    assert outcome.status == "fail_accuracy", outcome.detail


@pytest.mark.parametrize("name", UNREACHABLE)
def test_a_branch_that_no_input_reaches_is_inconclusive_until_it_is_ruled_out(check, name):
    outcome = check(target(UNREACHABLE[name]), backend=TRACED)
    assert outcome.status == "inconclusive" and "test_decisions.py:" in outcome.detail
    assert f'"{name}": lambda' in outcome.detail and "the export froze it" in outcome.detail
    advised = outcome.cause.advice.partition("fixed_decisions=")[2].removesuffix(").")
    ruled_out = target(UNREACHABLE[name], fixed_decisions=ast.literal_eval(advised))
    assert check(ruled_out, backend=TRACED, strict=True).status == "pass"


def test_valid_rules_a_branch_out_only_if_it_rejects_the_inputs_that_take_it(check):
    outcome = check(target(REACHABLE["item"], valid=lambda ids, x: ids < 500), backend=TRACED, strict=True)
    assert outcome.status == "pass" and "`valid` rules out" in outcome.accuracy.notes[0]
    assert check(target(UNREACHABLE["item"], valid=lambda ids, x: ids < 500), backend=TRACED).status == "inconclusive"


def raises(x):
    if x.sigmoid().max().item() > 2:
        raise ValueError("no probability")
    return x.sin()


def clamps(x):
    return (x.clamp(-1e30, 1e30) if x.isinf().any() else x).sin()


def logs(x):
    repr(x.detach().numpy().mean())
    return x.sin()


def replaces_nan(x):
    missing = ~x.isfinite()
    if missing.any():
        x = x.masked_fill(missing, 0)
    return x.sin()


def replaces_unequal(x):
    missing = x != x
    return (x.masked_fill(missing, 0) if missing.any() else x).sin()


def replaces_infinity(x):
    infinite = x == torch.inf
    return (x.masked_fill(infinite, 0) if infinite.any() else x).sin()


def warns_of_a_selection(x):
    rare = x.sigmoid() > 2
    if rare.any():
        repr(rare)
    return x.masked_fill(rare, 0)


@pytest.mark.parametrize(
    "model", [raises, clamps, logs, replaces_nan, replaces_unequal, replaces_infinity, warns_of_a_selection]
)
def test_a_side_that_raises_or_gives_the_same_answer_is_harmless(check, model):
    assert check(model, randn(8), backend=TRACED, strict=True).status == "pass"


@pytest.mark.parametrize("is_any", [torch.any, torch.sum])
def test_a_branch_that_acts_only_on_what_was_selected_is_not_harmless(check, is_any):
    def model(ids, x):
        rare = ids * 2 + 1 == 100_513
        if is_any(rare):
            x = x.masked_fill(rare, 0)
        return x.sin()

    outcome = check(model, torch.randint(100, (8,)), randn(8), backend=TRACED)
    assert outcome.status == "inconclusive" and "`if is_any(rare):`" in outcome.detail


@pytest.mark.parametrize(("longest", "status"), [(5, "inconclusive"), (3, "fail_accuracy")])
def test_a_frozen_length_is_called_a_number_and_no_decision(check, longest, status):
    def model(x, lengths):
        masked = x * (torch.arange(5) < lengths[:, None])
        return masked[:, : lengths.max().item()].sum(1)

    outcome = check(model, randn(2, 5), torch.tensor([longest, 2]), backend=TRACED)
    assert outcome.status == status and ("Python reads a number at" in outcome.detail) == (status == "inconclusive")


@pytest.mark.parametrize(("sign", "status"), [(-1, "inconclusive"), (1, "pass")])
def test_an_input_that_meets_one_of_two_conditions_settles_nothing(check, sign, status):
    def model(x, ids):
        if ids[0] == 4711 and ids[1] == 913:
            return sign * x.sin()
        return x.sin()

    outcome = check(model, randn(8), torch.tensor([3, 4]), backend=TRACED)
    assert outcome.status == status and (status == "pass" or "ids[1] == 913" in outcome.detail)


def test_it_is_only_listed_where_the_back_end_is_not_known_to_freeze(check):
    outcome = check(target(UNREACHABLE["a tensor"]))
    assert outcome.status == "pass" and "the back end may have frozen it" in outcome.accuracy.unchecked[0]


def in_a_file(folder, module, args, **options):
    torch.onnx.export(module, args, folder / "model.onnx", dynamo=False, **options)
    return registry.create("onnx-file", file=str(folder / "model.onnx"))


@pytest.mark.parametrize("name", ["a tensor", "item"])
def test_a_traced_file_gets_the_verdict_of_our_own_export(check, tmp_path, name):
    model = target(UNREACHABLE[name])
    file = in_a_file(tmp_path, model.module, model.args)
    outcome = check(model, backend=file)
    assert outcome.status == "inconclusive" and "the file has no branch on a value" in outcome.detail
    assert check(replace(model, fixed_decisions=[name]), backend=file, strict=True).status == "pass"


class Branches(nn.Module):
    def forward(self, x):
        if x.sigmoid().max() > 2:
            return -x
        return x.sin()


class BranchesUnlessExported(Branches):
    def forward(self, x):
        if torch.onnx.is_in_onnx_export():
            return torch.where(x.sigmoid().max() > 2, -x, x.sin())
        return super().forward(x)


@pytest.mark.parametrize("is_scripted", [True, False])
def test_a_file_that_may_have_both_sides_passes(check, tmp_path, is_scripted):
    model, x = Branches() if is_scripted else BranchesUnlessExported(), randn(8)
    outcome = check(
        model,
        x,
        backend=in_a_file(tmp_path, torch.jit._script.script(model) if is_scripted else model, (x,)),
    )
    assert outcome.status == "pass" and "may have frozen it" in outcome.accuracy.unchecked[0]


def test_a_branch_on_a_shape_is_not_the_one_that_a_file_lacks(check, tmp_path):
    class Squeezes(Branches):
        def forward(self, x):
            return super().forward(x).squeeze(0)

    x = randn(1, 8)
    file = in_a_file(tmp_path, Squeezes(), (x,), input_names=["x"], dynamic_axes={"x": {0: "rows"}})
    assert "If" in outline(file.path).operators
    assert check(Squeezes(), x, backend=file).status == "inconclusive"


def test_a_file_that_is_seen_to_follow_a_number_passes(check, tmp_path):
    class Scales(nn.Module):
        keeps_the_tensor = False

        def forward(self, x):
            return x / (x.abs().max() if self.keeps_the_tensor else x.abs().max().item())

    rewritten, x = Scales(), randn(8)
    rewritten.keeps_the_tensor = True
    assert check(Scales(), x, backend=in_a_file(tmp_path, rewritten, (x,)), strict=True).status == "pass"


FAR = 300_000


class Windowed(nn.Module):
    window = 200_000

    def forward(self, x):
        return x[-self.window :].cumsum(0)


class Compares(nn.Module):
    def forward(self, x):
        return x.sin() if x.shape[0] <= FAR else x


class Computes(nn.Module):
    def forward(self, x):
        return x.sin() if x.shape[0] <= 2**9 * 1e3 else x


class Refuses(nn.Module):
    window_seconds = 1e6

    def forward(self, x):
        if x.shape[0] > FAR:
            raise ValueError("too long")
        return x.sin()


def test_a_size_that_eager_refuses_is_no_boundary(check):
    model = Target(Refuses(), (randn(6),), dynamic_axes=[Axis("length", {"x": 0})])
    assert check(model, backend=TRACED, strict=True).status == "pass"


def test_a_far_boundary_of_a_traced_file_is_listed(check, tmp_path):
    x = randn(6)
    file = in_a_file(tmp_path, Compares(), (x,), input_names=["x"], dynamic_axes={"x": {0: "length"}})
    outcome = check(Compares(), x, backend=file, strict=True)
    assert outcome.status == "inconclusive" and "past 300000, the size that is compared at" in outcome.detail


@pytest.mark.parametrize(
    ("model", "backend", "words"),
    [
        (Windowed, None, "past 200000, the model's window"),
        (Compares, TRACED, "past 300000, the size that is compared at"),
        (Computes, TRACED, "past 512000, the size that is compared at"),
        pytest.param(Compares, "export", "past 300000, the end", marks=pytest.mark.nightly),
    ],
)
def test_a_boundary_beyond_the_search_is_listed_unless_the_axis_ends_before_it(check, model, backend, words):
    def outcome(**limit):
        axis = Axis("length", {"x": 0}, **limit)
        return check(Target(model(), (randn(6),), dynamic_axes=[axis]), backend=backend, strict=True)

    endless = outcome()
    assert endless.status == "inconclusive" and words in endless.detail
    assert outcome(max=9).status == "pass"


def test_a_single_string_is_refused():
    with pytest.raises(ValueError, match="fixed_decisions takes a list"):
        target(None, fixed_decisions="x > 2")


def test_with_the_search_off_a_branch_that_the_graph_lacks_is_listed(check):
    second = (torch.randint(100, (1, 6)), randn(6, 4))
    outcome = check(target(lambda ids, x: x.max() > 20, more_inputs=[second]), backend=TRACED, search="off")
    assert outcome.status == "pass" and "lacks that branch" in outcome.accuracy.unchecked[0]
