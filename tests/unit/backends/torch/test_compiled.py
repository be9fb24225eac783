import pytest
import torch
from torch import nn, randn

from torchparity import Target
from torchparity.backends import registry, user
from torchparity.backends.torch.compiled import require_compiler
from torchparity.common.errors import UsageError
from torchparity.comparisons import distribution


def test_a_compile_that_captured_nothing_is_no_pass(check):
    class Opaque(nn.Module):
        @torch.compiler.disable
        def forward(self, x):
            return x.sin()

    outcome = check(Opaque(), randn(4), backend="eager")
    assert (outcome.status, outcome.stage) == ("fail_to_run", "compile")
    assert "no graph" in outcome.detail


def test_a_function_left_to_eager_is_no_pass(check):
    class Looping(nn.Module):
        def forward(self, x):
            x = self.helper(x)
            for _ in range(2):
                x = x.cos()
                torch._dynamo.graph_break()
            return x

        def helper(self, x):
            return x.sin()

    outcome = check(Looping(), randn(4), backend="eager")
    assert outcome.status == "fail_to_run"
    assert "fell back to eager" in outcome.detail


def test_suppressed_compiler_errors_come_out(check):
    def broken(graph, inputs):
        raise ValueError("no kernel")

    with torch._dynamo.config.patch(suppress_errors=True):
        outcome = check(torch.sin, randn(4), backend=user.adopt(broken))
    assert outcome.status == "fail_to_run"
    assert "no kernel" in outcome.detail


def test_what_a_compiled_call_does_to_its_arguments_is_compared(check):
    def scribbling(graph, inputs):
        return lambda x: (graph(x), x.zero_())[0]

    outcome = check(torch.sin, randn(4), backend=user.adopt(scribbling))
    assert "after the call is changed, but eager leaves it" in outcome.detail


@pytest.mark.parametrize("backend", ["inductor", "aot-inductor"])
def test_inductor_without_a_compiler_is_refused(monkeypatch, backend):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(UsageError, match=r"needs a C\+\+ compiler"):
        registry.preflight(registry.create(backend), torch.device("cpu"))


def test_triton_needs_a_c_compiler(monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    with pytest.raises(UsageError, match="needs a C compiler on cuda"):
        require_compiler("inductor", "cuda")


def spying(seen, rewrite=None):
    """A compiler that records `fallback_random`, and that has kernels of its own where that is off."""

    def compiler(graph, inputs):
        seen.append(torch._inductor.config.fallback_random)
        for node in graph.graph.nodes:
            if rewrite and not seen[-1] and node.target is nn.functional.dropout:
                node.target = rewrite
        graph.recompile()
        return graph

    return user.adopt(compiler)


def test_a_model_that_draws_nothing_is_compiled_with_the_defaults(check):
    seen = []
    outcome = check(nn.Linear(4, 4), randn(3, 4), backend=spying(seen), training=True)
    assert (outcome.status, set(seen), outcome.prepared.default_call) == ("pass", {False}, None)


def own_dropout(x, p, *_):
    return x * (torch.rand_like(x) > p) / (1 - p)


def rarer_dropout(x, p, *_):
    return own_dropout(x, p / 2)


def dropout_with_another_mask_backward(x, p, *_):
    other = own_dropout(x, p)
    return own_dropout(x, p).detach() + other - other.detach()


@pytest.mark.parametrize(
    ("kernel", "status"),
    [(own_dropout, "pass"), (rarer_dropout, "fail_accuracy"), (dropout_with_another_mask_backward, "fail_accuracy")],
)
def test_a_compilers_own_dropout_is_checked_by_distribution(check, kernel, status):
    outcome = check(nn.Dropout(0.4), randn(8, 16), backend=spying([], kernel), training=True)
    assert outcome.status == status, outcome.detail
    assert status == "pass" or "another distribution" in outcome.detail


def test_inductors_own_random_kernels_pass(check):
    model, x = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.3), nn.Linear(16, 4)), randn(4, 8)
    outcome = check(Target(model, (x,), more_inputs=[(-x,)], probes=False), backend="inductor", training=True)
    assert outcome.status == "pass", outcome.detail
    assert any("compared by its distribution" in note for note in outcome.accuracy.notes)

    def answer(call):
        torch.manual_seed(0)
        with outcome.prepared.settings():
            return call(x.clone().requires_grad_().clone())

    assert torch.allclose(answer(outcome.prepared.call), answer(model), atol=1e-5)
    assert not torch.allclose(answer(outcome.prepared.default_call), answer(model), atol=1e-5)


def test_a_large_model_is_not_compiled_twice_and_that_is_listed(check, monkeypatch):
    monkeypatch.setattr(distribution, "_MOST_TRAINING_WORK", 1)
    seen = []
    outcome = check(nn.Dropout(0.4), randn(8, 16), backend=spying(seen), training=True)
    assert (outcome.status, set(seen)) == ("pass", {True})
    assert "own random kernels were not checked" in outcome.accuracy.unchecked[0]


class Named(nn.Module):
    def forward(self, x, name):
        return x.sin() * len(name)


def test_the_fall_back_past_the_default_limit_on_recompilation_is_reported(check):
    def outcome(count):
        more = [(randn(4), "n" * length) for length in range(2, count + 1)]
        return check(Target(Named(), (randn(4), "n"), more_inputs=more), backend="eager")

    past = outcome(9)
    assert (past.status, past.cause.kind) == ("fail_to_run", "eager_fallback")
    assert "compile one function 9 times, and after 8 it falls back to eager" in past.detail
    assert outcome(8).status == "pass"  # The other layouts that the search tries take it past the limit too.
    with torch._dynamo.config.patch(recompile_limit=16):
        assert outcome(9).status == "pass"


class Tapped(nn.Linear):
    def tap(self, hook):
        self.register_forward_hook(hook)


class TwoOutputs(nn.Linear):
    def __init__(self, is_chained):
        super().__init__(4, 4)
        self.is_chained = is_chained

    def forward(self, x):
        y = super().forward(x)
        return y, (y if self.is_chained else x).sin()


@pytest.mark.parametrize(
    ("words", "concerned", "other"),
    [
        ("ignores a hook", Tapped(4, 4), nn.Linear(4, 4)),
        ("out[1] is computed from out[0]", TwoOutputs(True), TwoOutputs(False)),
    ],
)
def test_what_holds_for_every_model_is_one_note_where_it_applies(check, words, concerned, other):
    for model, count in ((concerned, 1), (other, 0)):
        outcome = check(model, randn(3, 4), backend="aot_eager", training=True)
        assert (outcome.status, sum(words in note for note in outcome.accuracy.notes)) == ("pass", count)
