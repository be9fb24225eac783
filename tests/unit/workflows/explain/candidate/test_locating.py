"""The layer that `explain` names for a wrong candidate."""

import copy
from collections import OrderedDict

import pytest
from torch import nn, randn
from torch.nn import functional

import rewrites
from torchparity import Target
from torchparity.backends import user
from torchparity.backends.candidate.backend import Candidate
from torchparity.check import pipeline
from torchparity.check.workspace import Workspace
from torchparity.models.case_options import CaseOptions
from torchparity.models.loaded import as_target
from torchparity.models.transformers import generation
from torchparity.results.failure import Steps
from torchparity.workflows.explain import own_answers
from torchparity.workflows.explain.candidate.locating import Locator
from torchparity.workflows.explain.checks import Checks
from torchparity.workflows.explain.journal import Journal


@pytest.fixture
def locate(tmp_path):
    def run(target, function, **flags):
        backend, options, journal = Candidate.of(function), CaseOptions(**flags), Journal()
        built = generation.build(target[0], "user", options) if options.generate else as_target(target)
        model = pipeline.SharedModel(lambda: pipeline.load(built, backend, options))
        checks = Checks(journal, backend, options, 1, tmp_path / "check")
        whole = journal.ask("whole", lambda: checks.run(lambda: model, keep=tmp_path / "inputs"))
        assert whole.is_fault, whole.detail
        reference = model.reference(Steps())
        request = pipeline.request_for(reference, options, Workspace(tmp_path))
        return Locator(reference, pipeline.prepare_backend(backend, reference, request, Steps()), whole).findings()

    return run


def test_a_dropped_adapter(locate):
    found = locate(rewrites.build_with_lora(), rewrites.one_adapter_dropped, search="off")
    assert found["module"] == f"base_model.model.{rewrites.DROPPED}"


@pytest.mark.parametrize(
    "flags", [{}, pytest.param({"generate": True, "max_new_tokens": 3}, marks=pytest.mark.nightly)]
)
def test_an_epsilon_outside_the_root_beside_another_attention(locate, flags):
    found = locate(rewrites.build(), lambda model: rewrites.sdpa(rewrites.epsilon_outside(model)), **flags)
    assert found["module"] == rewrites.NORM and found["source"].partition(":")[0].endswith("rewrites.py")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4, eps=0.1), nn.GELU()
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        return x + self.act(self.norm(self.conv(x)))


def net():
    layers = OrderedDict(a=Block(), b=Block(), c=Block(), head=nn.Linear(5, 3))
    return Target(nn.Sequential(layers), (randn(2, 4, 5),), more_inputs=[(randn(2, 4, 5),)], probes=False)


def folded(block, eps=0.1):
    norm = copy.deepcopy(block.norm)
    norm.eps = eps
    return nn.utils.fuse_conv_bn_eval(block.conv, norm)


def folded_in_place(model):
    for name in "abc":
        block = model.get_submodule(name)
        block.conv, block.norm = folded(block, 0.09 if name == "b" else 0.1), nn.Identity()
    return model


class Renamed(nn.Module):
    def __init__(self, model, eps=0.1, approximate="none", residual=1):
        super().__init__()
        self.stages = nn.ModuleList([folded(model.a), folded(model.b, eps), folded(model.c)])
        self.last, self.kinds, self.residuals = model.head, ["none", approximate, "none"], [1, residual, 1]

    def forward(self, x):
        for stage, kind, residual in zip(self.stages, self.kinds, self.residuals, strict=True):
            x = residual * x + functional.gelu(stage(x), approximate=kind)
        return self.last(x)


def as_a_function(model):
    weights = [(conv.weight, conv.bias) for conv in Renamed(model, eps=0.09).stages]

    def run(x):
        for weight, bias in weights:
            x = x + functional.gelu(functional.conv1d(x, weight, bias))
        return x @ model.head.weight.T + model.head.bias

    return run


class Scaled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x) * 1.01


def spoilt_afterwards(model):
    model.b.conv = Scaled(model.b.conv)
    return model


def other_weights(model):
    renamed = Renamed(model)
    renamed.stages[1].reset_parameters()
    return renamed


def raises(model):
    model.b.conv = nn.Conv1d(3, 4, 1)
    return model


@pytest.mark.parametrize(
    ("candidate", "layers"),
    [
        (folded_in_place, ["b.norm"]),
        (lambda model: Renamed(model, eps=0.09), ["b.norm"]),
        (lambda model: Renamed(model, approximate="tanh"), ["b.act"]),
        (lambda model: Renamed(model, residual=0.9), ["b"]),
        (as_a_function, ["b.norm"]),
        (spoilt_afterwards, ["b.conv"]),
        (other_weights, ["b.conv", "b.norm"]),
        (raises, ["b.conv"]),
    ],
)
def test_where_layers_were_fused_or_renamed(locate, candidate, layers):
    assert locate(net(), candidate)["module"] in layers


def test_layers_that_have_other_numbers(locate):
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 4))
    found = locate((model, (randn(3, 4),)), lambda old: nn.Sequential(old[0], old[2], nn.Sigmoid(), old[4]))
    assert (found["module"], found["candidate_module"]) == ("3", "2 (Sigmoid)")


class Leaky(nn.Module):
    def forward(self, x):
        return functional.gelu(x) + 0.01 * (x - x.detach())


def test_a_wrong_backward_pass(locate):
    def rewrite(model):
        model.b.act = Leaky()
        return model

    found = locate(net(), rewrite, training=True)
    assert (found["module"], found["direction"]) == ("b.act", "backward")


def test_a_wrong_backward_pass_after_the_last_layer_is_not_that_layers_fault(locate):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.leak = nn.Linear(4, 4), 0.0

        def forward(self, x):
            y = self.linear(x)
            return y.tanh() + self.leak * (y - y.detach())

    def rewrite(model):
        model[1].leak = 0.1
        return model

    found = locate(Target(nn.Sequential(nn.Linear(4, 4), Gated()), (randn(3, 4),)), rewrite, training=True)
    assert found["module"] == "1" and "sends back to 1.linear" in found["part_detail"]


def test_the_layer_that_loses_the_most(locate):
    def rounded(model):
        for layer, steps in ((model.a.conv, 1000), (model.b.conv, 4), (model.head, 1000)):
            layer.weight.data = (layer.weight * steps).round() / steps
        return model

    assert locate(net(), rounded, data=[(randn(50, 4, 5),)], require=("snr>=60",))["module"] == "b.conv"


@pytest.mark.parametrize("ignores", [True, False])
def test_a_back_end_that_ignores_its_module_is_recognised(ignores, tmp_path):
    class Backend:
        def prepare(self, request):
            return other if ignores else Scaled(request.module)

    other, backend, options = net().module.eval(), user.adopt(Backend()), CaseOptions()
    reference = pipeline.SharedModel(lambda: pipeline.load(net(), backend, options)).reference(Steps())
    assert own_answers.ignores_its_module(reference, backend, options, Workspace(tmp_path)) == ignores
