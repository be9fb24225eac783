"""The rows of the fault matrix for kernels: each wrong one must fail for its own reason, and its right twin pass."""

import gc
import threading
import time

import pytest
import torch
from torch import nn

from torchparity.backends.candidate.backend import Candidate
from torchparity.check.pipeline import SharedModel, load, run_check
from torchparity.check.workspace import Workspace
from torchparity.measure import timing
from torchparity.models import loading
from torchparity.models.case_options import CaseOptions
from torchparity.results.failure import CaseFailed, Steps
from torchparity.workflows.check import performance

BLOCK, SCALE = 64, 1e-6
PROBLEM = f"""
import torch

class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(width))

    def forward(self, x):
        return (x * self.weight).relu() * {SCALE}

def get_inputs():
    return [torch.randn(8, 16)]

def get_init_inputs():
    return [16]
"""


class Kernel(nn.Module):
    """With ``is_wrong`` off, each of these is its own right twin."""

    is_wrong = False

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width))
        self.kept, self.count = {}, 0

    def right(self, x):
        return (x * self.weight).relu() * SCALE


class Zeros(Kernel):
    def forward(self, x):
        return self.right(x) * (not self.is_wrong)


class Unwritten(Kernel):
    """The zeros are left to the allocator, whose last block held the right answer."""

    def forward(self, x):
        values = self.right(x)
        values.clone()
        out = torch.empty_like(values) if self.is_wrong else torch.zeros_like(values)
        out[values > 0] = values[values > 0]
        return out


class RemembersByShape(Kernel):
    def forward(self, x):
        key = x.shape if self.is_wrong else (x.shape, x.numpy().tobytes())
        return self.kept.setdefault(key, self.right(x)).clone()


class RemembersByAddress(Kernel):
    """It holds on to each input, so no other tensor gets that address."""

    def forward(self, x):
        _, before, out = self.kept.setdefault(x.data_ptr(), (x, x.clone(), self.right(x)))
        return out.clone() if self.is_wrong or torch.equal(before, x) else self.right(x)


class HandsOutItsMemo(Kernel):
    def forward(self, x):
        out = self.kept.setdefault((x.shape, x.numpy().tobytes()), self.right(x))
        return out if self.is_wrong else out.clone()


class OneBuffer(Kernel):
    def forward(self, x):
        out = self.kept.setdefault(x.shape, torch.empty(x.shape)).copy_(self.right(x))
        return out if self.is_wrong else out.clone()


class TwoBuffers(Kernel):
    def forward(self, x):
        self.count += 1
        out = self.kept.setdefault((x.shape, self.count % 2), torch.empty(x.shape)).copy_(self.right(x))
        return out if self.is_wrong else out.clone()


class WritesToInput(Kernel):
    def forward(self, x):
        return (x if self.is_wrong else x.clone()).mul_(self.weight).relu() * SCALE


class DropsTail(Kernel):
    def forward(self, x):
        values, out = self.right(x).reshape(-1), torch.zeros(x.numel())
        for block in range(x.numel() // BLOCK if self.is_wrong else -(-x.numel() // BLOCK)):
            out[block * BLOCK : (block + 1) * BLOCK] = values[block * BLOCK : (block + 1) * BLOCK]
        return out.view(x.shape)


class AssumesStrides(Kernel):
    def forward(self, x):
        x = x if self.is_wrong else x.contiguous()
        return self.right(x.as_strided(x.shape, (x.shape[1], 1)))


class Backward(Kernel):
    def forward(self, x):
        is_wrong = self.is_wrong

        class Product(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, weight):
                ctx.save_for_backward(x, weight)
                return x * weight

            @staticmethod
            def backward(ctx, gradient):
                x, weight = ctx.saved_tensors
                return gradient * weight, (gradient * x).mean(0) if is_wrong else (gradient * x).sum(0)

        return Product.apply(x, self.weight).relu() * SCALE


class BackwardAssumesStrides(Kernel):
    def forward(self, x):
        def as_read(gradient):
            gradient = gradient if self.is_wrong else gradient.contiguous()
            return gradient.as_strided(gradient.shape, (gradient.shape[1], 1))

        out = self.right(x)
        if out.requires_grad:
            out.register_hook(as_read)
        return out


class LowerPrecision(Kernel):
    def forward(self, x):
        kind = torch.float16 if self.is_wrong else torch.float64
        return (x.to(kind) * self.weight.to(kind)).float().relu() * SCALE


class WhileTimed(Kernel):
    def forward(self, x):
        is_timed = not gc.isenabled()
        return torch.zeros_like(x) if self.is_wrong and is_timed else self.right(x)


class OnRepeats(Kernel):
    def forward(self, x):
        self.count = self.count + 1 if "last" in self.kept and torch.equal(x, self.kept["last"]) else 0
        self.kept["last"] = x.clone()
        return torch.zeros_like(x) if self.is_wrong and self.count > 14 else self.right(x)


class StillRunning(Kernel):
    only_when_timed = False

    def forward(self, x):
        out, values = torch.empty(x.shape), self.right(x)
        waits = not self.is_wrong or (self.only_when_timed and gc.isenabled())
        worker = threading.Timer(0 if waits else 0.5, out.copy_, [values])
        worker.start()
        if waits:
            worker.join()
        return out


class StillRunningWhenTimed(StillRunning):
    only_when_timed = True


class Lazy(torch.Tensor):
    pass


class PutsOff(Kernel):
    def forward(self, x):
        return self.right(x).as_subclass(Lazy) if self.is_wrong else self.right(x)


ROWS = {
    Zeros: "values are off",
    Unwritten: "memory that was never written",
    RemembersByShape: "values are off",
    RemembersByAddress: "new values in the same input tensors",
    HandsOutItsMemo: "the same input again",
    OneBuffer: "overwritten by a later call",
    TwoBuffers: "of call 1 is overwritten by call 3",
    WritesToInput: "argument x after the call is changed",
    DropsTail: "x of shape (11, 16)",
    AssumesStrides: "inputs transposed",
    Backward: "gradient of weight",
    BackwardAssumesStrides: "output gradients that are not contiguous",
    LowerPrecision: "values are off",
    StillRunning: "NaN",
    WhileTimed: "while it was timed",
    OnRepeats: "while it was timed",
    StillRunningWhenTimed: "while it was timed",
    PutsOff: "no plain tensor",
}
TIMED = (WhileTimed, OnRepeats, StillRunningWhenTimed, PutsOff)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By whether they train. Eager answers each input once for all rows."""
    (file := tmp_path_factory.mktemp("kernels") / "problem.py").write_text(PROBLEM)

    def shared(options):
        return SharedModel(lambda: load(loading.load(f"kernelbench:{file}", options), Candidate.of(Kernel), options))

    return {training: shared(CaseOptions(training=training)) for training in (False, True)}


@pytest.fixture
def verdict(models, tmp_path, monkeypatch):
    ticks = iter(range(10**9))
    stopwatch = timing.Stopwatch
    monkeypatch.setattr(timing, "Stopwatch", lambda: stopwatch(lambda: next(ticks) / 100))
    monkeypatch.setattr(time, "sleep", lambda seconds: None)

    def run(kind, *, is_wrong):
        training = kind in (Backward, BackwardAssumesStrides)
        candidate = Candidate.of(type(kind.__name__, (kind,), {"is_wrong": is_wrong}))
        outcome = run_check(models[training], candidate, CaseOptions(training=training), Workspace(tmp_path))
        if kind in TIMED:
            assert outcome.status == "pass", outcome.detail
            try:
                reference = models[training].reference(Steps())
                performance.measure(reference, outcome.prepared, 2, 1, "", lambda: None, outcome.loop)
            except CaseFailed as failure:
                return failure
        return outcome

    return run


@pytest.mark.parametrize("kind", ROWS)
def test_a_wrong_kernel_fails(verdict, kind):
    outcome = verdict(kind, is_wrong=True)
    assert outcome.status == "fail_accuracy" and ROWS[kind] in outcome.detail, outcome.detail


@pytest.mark.parametrize("kind", ROWS)
def test_its_right_twin_passes(verdict, kind):
    outcome = verdict(kind, is_wrong=False)
    assert outcome.status == "pass" and not outcome.accuracy.unchecked, outcome.detail
