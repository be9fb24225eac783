"""A candidate that generates or keeps state must be right while it is timed, too."""

import gc

import pytest
import torch
from torch import nn, randn

import rewrites
from torchparity import Target
from torchparity.backends.candidate.backend import Candidate
from torchparity.check import pipeline
from torchparity.check.workspace import Workspace
from torchparity.models.case_options import CaseOptions
from torchparity.models.transformers import generation
from torchparity.results.failure import CaseFailed, Steps
from torchparity.workflows.check import performance


@pytest.fixture
def timed(tmp_path, monkeypatch):
    monkeypatch.setattr(performance, "_PAUSE_SECONDS", 0)

    def run(model, candidate, **flags):
        options, backend = CaseOptions(**flags), Candidate.of(candidate)
        built = generation.build(model, "user", options) if options.generate else model
        shared = pipeline.SharedModel(lambda: pipeline.load(built, backend, options))
        outcome = pipeline.run_check(shared, backend, options, Workspace(tmp_path))
        assert outcome.status == "pass", outcome.detail
        reference = shared.reference(Steps())
        return performance.measure(reference, outcome.prepared, 2, 1, "", lambda: None, is_handwritten=True)

    return run


class Running(nn.Module):
    def __init__(self, forgets_when_timed=False):
        super().__init__()
        self.total, self.forgets_when_timed = nn.Buffer(torch.zeros(4)), forgets_when_timed

    def forward(self, x):
        total = 0.9 * self.total + x.mean(0)
        if gc.isenabled() or not self.forgets_when_timed:
            self.total = total
        return x + total


def stateful():
    return Target(Running(), (randn(3, 4),), more_inputs=[(randn(3, 4),)], probes=False)


def test_state_that_is_lost_only_while_it_is_timed(timed):
    assert timed(stateful(), Running())
    with pytest.raises(CaseFailed, match="while it was timed, in call 2, out: 12 of 12 values are off"):
        timed(stateful(), Running(forgets_when_timed=True))


def test_a_shortcut_that_begins_after_many_calls_in_a_row_is_never_timed(timed):
    in_a_row = []

    class Counting(Running):
        calls = 0

        def forward(self, x):
            self.calls += 1
            in_a_row.append(0 if gc.isenabled() else self.calls)
            return super().forward(x)

    assert timed(stateful(), Counting())
    assert 0 < max(in_a_row) <= 32


def test_state_that_cannot_be_put_back_is_no_failure(timed):
    def build():
        totals = [torch.zeros(4)]

        def call(x):
            totals[0] = 0.9 * totals[0] + x.mean(0)
            return x + totals[0]

        return call

    assert timed(stateful(), build)


@pytest.mark.nightly
def test_a_layer_that_is_skipped_only_while_generation_is_timed(timed):
    def skipping(model):
        model.model.layers[0].mlp.register_forward_hook(lambda layer, args, output: output * gc.isenabled())
        return model

    assert timed(rewrites.llama(), rewrites.sdpa, generate=True, max_new_tokens=3)
    with pytest.raises(CaseFailed, match=r"while it was timed, out\.logits"):
        timed(rewrites.llama(), skipping, generate=True, max_new_tokens=3)
