"""Several calls from one start state."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch import nn, randn

from torchparity import Target
from torchparity.backends import user
from torchparity.check import pipeline
from torchparity.models.case_options import CaseOptions
from torchparity.models.inputs import Calls, Inputs


class Serves:
    def __init__(self, make):
        self.prepare = lambda request: make(request.module)


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        return self.total.add_(x) * 2


@pytest.fixture
def in_sequence(tmp_path):
    def run(module, args, make, feedback=None):
        backend, options = user.adopt(Serves(make)), CaseOptions()
        calls = Calls(tuple(Inputs.of(module, [arg + step for arg in args], {}) for step in range(3)), feedback)
        loaded = replace(pipeline.load(Target(module, args), backend, options), sequences={"three calls": calls})
        return pipeline.run_check(pipeline.SharedModel(lambda: loaded), backend, options, pipeline.Workspace(tmp_path))

    return run


def test_state_that_a_back_end_forgets_shows_in_the_second_call(in_sequence):
    assert in_sequence(Total(), (randn(4),), lambda module: module).status == "pass"
    forgetful = in_sequence(Total(), (randn(4),), lambda module: lambda x: x * 2)
    assert forgetful.detail.startswith("on input 'three calls', in call 2, out: 4 of 4 values are off")


def test_each_side_is_fed_its_own_output(in_sequence):
    cell, args, states = nn.RNNCell(4, 4), (randn(2, 4), randn(2, 4)), []

    def feed(inputs, output):
        return inputs.override({"hx": output})

    def watched(x, hx):
        states.append((hx, cell(x, hx)))
        return states[-1][1]

    assert in_sequence(cell, args, lambda module: watched, feed).status == "pass"
    assert any(torch.equal(later, earlier) for (_, earlier), (later, _) in itertools.pairwise(states))
