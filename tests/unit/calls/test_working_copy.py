"""Small weights are copied for a back end of the user's, and large ones are shared. Both must behave alike."""

import pytest
import torch
from torch import nn, randn

from torchparity import Target
from torchparity.calls import weight_files
from torchparity.calls.working_copy import WorkingCopy


@pytest.fixture(autouse=True, params=["copied", "shared"])
def _size(request, monkeypatch):
    monkeypatch.setattr(weight_files, "LARGE_MODEL", 2**62 if request.param == "copied" else 0)


def scale(layer):
    layer.weight.data.mul_(1.01)


def one_value_through_numpy(layer):
    layer.weight.detach().numpy()[-1, -1] += 1


def replace(layer):
    layer.weight = nn.Parameter(layer.weight * 1.01)


class Editing:
    def __init__(self, edit, at_call):
        self.edit, self.at_call, self.calls = edit, at_call, 0

    def prepare(self, request):
        def call(x):
            self.calls += 1
            if self.calls == self.at_call:
                self.edit(request.module)
            return request.module(x)

        if not self.at_call:
            self.edit(request.module)
        return call


@pytest.mark.parametrize("at_call", [0, 2])
@pytest.mark.parametrize("edit", [scale, one_value_through_numpy, replace])
def test_an_edit_of_the_weights_fails_and_never_reaches_the_model(check, edit, at_call):
    layer = nn.Linear(129, 129)
    before = layer.weight.detach().clone()
    target = Target(layer, (randn(2, 129),), more_inputs=[(randn(2, 129),)], probes=False)
    assert check(target, backend=Editing(edit, at_call)).status == "fail_accuracy"
    assert torch.equal(layer.weight, before)


def test_each_side_keeps_its_own_writes():
    layer = nn.Linear(128, 128).requires_grad_(False)
    layer.weight.zero_()
    copy = WorkingCopy(layer)
    with copy.applied():
        view = layer.weight[0]
    layer.weight.add_(1)
    with copy.applied():
        assert not layer.weight.any()
        view.add_(5)
    assert (layer.weight == 1).all()
    with copy.applied():
        assert layer.weight.sum() == 5 * 128


def test_weights_that_were_moved_to_files_are_not_copied_back_into_memory(monkeypatch):
    monkeypatch.setattr(weight_files, "LARGE_MODEL", 0)
    layer = nn.Linear(128, 128, bias=False)
    before = layer.weight.detach().clone()
    weight_files.InFiles([layer.weight])
    with WorkingCopy(layer).applied():
        assert layer.weight.untyped_storage().filename
        scale(layer)
    assert torch.equal(layer.weight, before)


def test_a_back_end_may_free_the_weights():
    layer = nn.Linear(128, 128)
    before, copy = layer.weight.detach().clone(), WorkingCopy(layer)
    with copy.applied():
        layer.weight.untyped_storage().resize_(0)
    with copy.applied():
        assert layer.weight.untyped_storage().nbytes() == 0
    assert torch.equal(layer.weight, before)


def test_buffers_that_are_views_of_each_other_stay_so():
    model = nn.Module()
    model.cache = nn.Buffer(torch.zeros(2, 3))
    model.keys = nn.Buffer(model.cache[1])
    with WorkingCopy(model).applied():
        model.keys.add_(1)
        assert model.cache.tolist() == [[0, 0, 0], [1, 1, 1]]
    assert not model.cache.any()
