import linecache
import logging

import pytest
import torch
from torch import nn

from torchparity import Target
from torchparity.backends import registry
from torchparity.check import pipeline
from torchparity.models.case_options import CaseOptions
from torchparity.models.inputs import Inputs
from torchparity.workflows.explain import python_path
from torchparity.workflows.explain.parts import Part


class Flagged(nn.Module):
    def forward(self, x):
        if len(x) > 2:
            logging.getLogger(__name__).debug("a long input")
        is_odd = False
        for size in x.shape:
            if size % 2:  # blamed
                is_odd = True
        x = x.sin()
        if is_odd:
            x = x.cos()
        return x


class OnOneLine(nn.Module):
    def forward(self, x):
        return x * 2.0 if len(x) < 3 else x * 3.0  # blamed


class Looping(nn.Module):
    def forward(self, x):
        for _ in range(len(x)):  # blamed
            x = x.sin()
        return x


class OnlyLogs(nn.Module):
    def forward(self, x):
        if len(x) > 2:
            logging.getLogger(__name__).debug("a long input")
        return x.view(len(x), -1)


def partings(layer):
    model = nn.Sequential(nn.Tanh(), layer)
    loaded = pipeline.load(Target(model, (torch.ones(2, 2),)), registry.create("export"), CaseOptions())
    longer, paths = Inputs.of(model, (torch.ones(3, 2),), {}), {id(each): name for name, each in model.named_modules()}
    return list(python_path.partings(Part("", model, [loaded.example], loaded), loaded.example, longer, paths))


@pytest.mark.parametrize("layer", [Flagged, OnOneLine, Looping])
def test_the_first_decision_that_matters_is_found(layer):
    found = partings(layer())[0]
    assert linecache.getline(*found.line).endswith("# blamed\n")
    assert found.module == "1"


def test_a_decision_that_changes_no_operator_is_no_suspect():
    assert not partings(OnlyLogs())


def test_the_paths_are_followed_past_each_decision():
    found = partings(nn.Sequential(OnOneLine(), Looping(), OnlyLogs(), Looping(), OnOneLine()))
    assert [each.module for each in found] == ["1.0", "1.1", "1.3", "1.4"]
