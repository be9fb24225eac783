"""The forms that a candidate may have, and what it is checked for."""

import functools
import runpy

import pytest
import torch
import triton
import triton.language as tl
from torch import nn, randn
from triton.language.extra import libdevice

from torchparity import Target, assert_parity
from torchparity.backends.candidate import building
from torchparity.backends.candidate.backend import Candidate
from torchparity.backends.candidate.surroundings import NOT_TIMED
from torchparity.check.pipeline import run_check
from torchparity.check.workspace import Workspace
from torchparity.common.errors import UsageError
from torchparity.models import loading, names
from torchparity.models.case_options import CaseOptions
from torchparity.workflows.check import config
from torchparity.workflows.check.options import CheckOptions
from torchparity.workflows.check.plan import Planner


def model():
    return nn.Sequential(nn.Linear(4, 6), nn.Dropout(), nn.Tanh())


def quickly(module, candidate, **more):
    target = Target(module, (randn(3, 4),), more_inputs=[(randn(3, 4),)], probes=False)
    return assert_parity(target, candidate=candidate, **more)


def in_a_new_layer(twin):
    layer = nn.Linear(4, 6)
    layer.load_state_dict(twin[0].state_dict())
    return nn.Sequential(layer, nn.Tanh())


def test_every_form_passes_and_is_left_as_it_was():
    first = model()
    other = building.copy_of(first)
    other.extension = torch  # It cannot be copied.
    forms = [other, lambda: other, lambda twin: twin, model, lambda x: first[0](x).tanh(), in_a_new_layer]
    forms.append(lambda twin: functools.partial(lambda layer, x: layer(x).tanh(), twin[0]))
    assert list(quickly(first, forms)) == [f"candidate {number}" for number in range(1, 8)]
    assert len(quickly(first, [other, model, in_a_new_layer], dtype="bfloat16")) == 3
    assert other.training and other[0].weight.dtype == torch.float32


def test_the_function_edits_a_copy():
    def spoil(twin):
        twin[0].bias.data += 1
        return twin

    first = model()
    bias = first[0].bias.clone()
    with pytest.raises(AssertionError, match="fail_accuracy"):
        quickly(first, spoil)
    assert torch.equal(first[0].bias, bias)


def test_a_function_of_a_tensor_is_not_handed_the_model():
    with pytest.raises(AssertionError, match="fail_accuracy"):
        quickly(nn.ReLU(), lambda x: x)


def test_mistakes_in_the_call_are_named():
    with pytest.raises(ValueError, match=r"^Sequential is a module, and no back end.*candidate=[^\n]*$"):
        assert_parity(model(), (randn(3, 4),), backend=model())
    with pytest.raises(ValueError, match="a module or a function, not int"):
        quickly(model(), 3)
    with pytest.raises(AssertionError, match="but this one returned NoneType"):
        quickly(model(), lambda twin: None)


def test_a_switch_to_lower_precision_holds_for_the_candidate_alone():
    seen = set()

    class Watching(nn.Module):
        def forward(self, x):
            seen.add((hasattr(self, "is_candidate"), torch.get_float32_matmul_precision()))
            return x * 2

    def with_tf32(twin):
        torch.set_float32_matmul_precision("high")
        twin.is_candidate = True
        return twin

    quickly(Watching(), with_tf32)
    assert seen == {(True, "high"), (False, "highest")}


class Running(nn.Module):
    def __init__(self, decay):
        super().__init__()
        self.decay = decay
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.total = self.decay * self.total + x.mean(0)
        return x + self.total


def test_state_starts_anew_for_each_sequence():
    quickly(Running(0.5), Running(0.5))
    with pytest.raises(AssertionError, match="in call 2"):
        quickly(Running(0.5), Running(0.6))


def test_under_a_requirement_its_state_is_its_own_too():
    data, require = [(1 + randn(3, 4),) for _ in range(32)], "snr>=40"
    quickly(Running(0.5), Running(0.5), data=data, require=require)
    with pytest.raises(AssertionError, match="in call"):
        assert_parity(Running(0.5), data[0], candidate=Running(0.0), data=data, require=require)


def test_a_size_that_it_refuses_is_listed_and_is_no_failure(check):
    outcome = check(torch.relu, randn(8), backend=Candidate.of(lambda: lambda x: x.view(2, 4).relu().flatten()))
    assert outcome.status == "pass" and "refuses another size" in outcome.accuracy.unchecked[0]


def outcome_of(folder, problem, candidate):
    options = CaseOptions()
    return run_check(loading.load(f"kernelbench:{problem}", options), candidate, options, Workspace(folder))


def test_the_triton_example_passes_and_is_not_timed(repository, tmp_path):
    kernels = runpy.run_path(str(repository / "examples/kernel/solution.py"))
    right, wrong = (
        outcome_of(tmp_path, repository / "examples/kernel/problem.py", Candidate.of(kernels[name]))
        for name in ("ModelNew", "WholeBlocksOnly")
    )
    assert right.status == "pass" and right.prepared.why_not_timed() == NOT_TIMED
    assert wrong.status == "fail_accuracy" and "x of shape (19, 32)" in wrong.detail


def test_a_kernel_that_is_autotuned_and_uses_libdevice():
    @triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32})], key=["count"])
    @triton.jit
    def kernel(x, out, count, BLOCK: tl.constexpr):
        index = tl.arange(0, BLOCK)
        values = libdevice.tanh(tl.load(x + index, mask=index < count, other=0.0))
        tl.store(out + index, values - tl.sum(values), mask=index < count)

    def launch(x):
        kernel[(1,)](x, out := torch.empty_like(x), x.numel())
        return out

    class Centred(nn.Module):
        def forward(self, x):
            return x.tanh() - x.tanh().sum()

    assert "it is also right with BLOCK=32 in kernel" in quickly(Centred(), launch)["candidate"].notes


def doubling(blocks):
    """Its grid is right only for blocks of 16 and more."""

    @triton.autotune([triton.Config({"BLOCK": b}, num_warps=w) for b in blocks for w in (2, 4)], key=["count"])
    @triton.jit
    def kernel(x, out, count, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK != 4)
        index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + index, 2 * tl.load(x + index, mask=index < count), mask=index < count)

    def launch(x):
        kernel[(triton.cdiv(len(x), 16),)](x.contiguous(), out := x.new_empty(len(x)), len(x))
        return out

    return Candidate.of(launch)


def test_each_config_gets_the_whole_search(check):
    outcome = check(lambda x: 2 * x, randn(8), backend=doubling([16, 8]))
    assert outcome.status == "fail_accuracy" and outcome.detail.startswith("with BLOCK=8 in kernel, on input 'arg0")
    assert outcome.variant == 1  # which `explain` chooses again


def test_configs_that_are_asserted_away_do_not_count_and_too_many_are_listed(check):
    target = Target(nn.Identity(), (randn(8),), more_inputs=[(randn(8),)], probes=False)
    target.module.forward = lambda x: 2 * x
    outcome = check(target, backend=doubling([4, *(2**n for n in range(4, 12))]))
    assert outcome.status == "pass", outcome.detail
    assert outcome.accuracy.unchecked == ["only the first 8 of the 9 configs of kernel were checked"]


def test_a_kernel_without_a_mask_fails_although_its_answers_would_be_right(check):
    @triton.jit
    def kernel(x, out):
        index = tl.program_id(0) * 8 + tl.arange(0, 8)
        tl.store(out + index, 2 * tl.load(x + index))

    def launch(x):
        kernel[(triton.cdiv(len(x), 8),)](x.contiguous(), out := x.new_empty(len(x)))
        return out

    outcome = check(lambda x: 2 * x, randn(16), backend=Candidate.of(launch))
    assert outcome.status == "fail_to_run" and "reads 5 values outside its tensors" in outcome.detail


def test_a_solution_gets_the_problems_weights_however_it_holds_them(repository, tmp_path):
    class OtherOrder(nn.Module):
        def __init__(self, features):
            super().__init__()
            self.b, self.w = nn.Parameter(randn(2 * features)), nn.Parameter(randn(2 * features, features))

        def forward(self, x):
            gate, value = (x @ self.w.T + self.b).chunk(2, -1)
            return gate * gate.sigmoid() * value

    class Halved(OtherOrder):
        def __init__(self, features):
            nn.Module.__init__(self)
            self.linear = nn.Linear(features, 2 * features)
            self.linear.weight.data /= 2

        w, b = property(lambda self: self.linear.weight * 2), property(lambda self: self.linear.bias)

    for kind in (OtherOrder, Halved):
        outcome = outcome_of(tmp_path, repository / "examples/kernel/problem.py", Candidate.of(kind))
        assert outcome.status == "pass", outcome.detail


NORMED = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(4, 6), torch.nn.BatchNorm1d(6)

    def forward(self, x):
        return self.norm(self.linear(x))

def get_inputs():
    return [torch.rand(3, 4)]

def get_init_inputs():
    return []
"""


@pytest.mark.parametrize("left_out", ["", "weight", "bias", "running_mean", "running_var"])
def test_a_solution_cannot_leave_out_what_a_new_norm_holds_but_may_fold_it(tmp_path, left_out):
    class Folded(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.bn = nn.Linear(4, 6).eval(), nn.BatchNorm1d(6).eval()
            if left_out:
                setattr(self.bn, left_out, getattr(nn.BatchNorm1d(6), left_out))
            self.folded = nn.utils.fuse_linear_bn_eval(self.linear, self.bn)

        def forward(self, x):
            return self.folded(x)

    (problem := tmp_path / "normed.py").write_text(NORMED)
    outcome = outcome_of(tmp_path, problem, Candidate.of(Folded))
    assert outcome.status == ("fail_accuracy" if left_out else "pass"), outcome.detail


def test_weights_that_hide_a_fault_get_a_note():
    notes = quickly(nn.LayerNorm(4), lambda x: nn.functional.layer_norm(x, (4,)))["candidate"].notes
    assert any("only zeros or only ones in weight, bias" in note for note in notes)


def test_a_function_that_holds_float32_weights_is_told_that_it_is_not_cast():
    first = model()
    with pytest.raises(AssertionError, match="A function is not cast"):
        quickly(first, lambda x: first(x), dtype="bfloat16")


def test_a_triton_kernel_computes_in_bfloat16():
    @triton.jit
    def kernel(x, out):
        index = tl.arange(0, 16)
        values = tl.load(x + index, mask=index < 12, other=0.0)
        tl.store(out + index, tl.maximum(values * values + values, 0.0) + tl.sum(values), mask=index < 12)

    def launch(x):
        kernel[(1,)](x, out := torch.empty_like(x))
        return out

    class Plain(nn.Module):
        def forward(self, x):
            return (x * x + x).relu() + x.sum()

    quickly(Plain(), launch, dtype="bfloat16")


@pytest.mark.nightly
def test_fused_attention_trains_like_the_plain_one():
    class Attention(nn.Module):
        def forward(self, q, k, v):
            return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v

    def fused(q, k, v, factor=1):
        return nn.functional.scaled_dot_product_attention(q, k, v, scale=factor / q.shape[-1] ** 0.5)

    args = tuple(randn(2, 2, 16, 8) for _ in range(3))
    assert_parity(Attention(), args, candidate=fused, training=True)
    with pytest.raises(AssertionError, match="fail_accuracy"):
        assert_parity(Attention(), args, candidate=lambda q, k, v: fused(q, k, v, 1.0001), training=True)


def test_a_running_sum_may_be_kept_in_float32():
    class Running(nn.Module):
        def forward(self, x):
            return x.cumsum(1)

    assert_parity(Running(), (torch.rand(2, 2048),), candidate=lambda x: torch.from_numpy(x.numpy().cumsum(1)))


def test_a_file_that_is_no_problem_is_refused(repository):
    with pytest.raises(UsageError, match="does not define Model or get_inputs"):
        names.check(f"kernelbench:{repository}/examples/rewrite.py")


def test_candidates_in_the_config_and_in_the_command_that_repeats_a_case(repository, tmp_path):
    file = repository / "examples/rewrite.py"
    (tmp_path / "pyproject.toml").write_text(
        f'[tool.torchparity.targets.net]\ntarget = "{file}:build"\ncandidates = ["{file}:mine"]\n'
        f'expected = [{{ backend = "{file}:mine", status = "fail_accuracy", reason = "epsilon" }}]'
    )
    known = config.read(tmp_path / "pyproject.toml")
    planner = Planner(CheckOptions(), known)
    (case,) = planner.cases
    assert case.backend == f"candidate={file}:mine" and known.targets["net"].expectations(case)
    assert planner.narrowed(case).flags() == ["net", "--candidate", f"{file}:mine"]
