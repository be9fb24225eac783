import pytest
import torch
from torch import nn, randn

from torchparity.backends import registry, user
from torchparity.backends.torch.compiled import require_compiler
from torchparity.common.errors import UsageError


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
