import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, randn

from torchparity import Target


def shapes(target):
    return sorted(len(args[0]) for args in [target.args, *(args for args, _ in target.more_inputs)])


def traces(module):
    hooks = [dict(value) for name, value in vars(module).items() if name.endswith("hooks")]
    return dict(vars(type(module))), set(vars(module)), hooks


@pytest.mark.parametrize(
    "call",
    [
        lambda layer, x: layer(x),
        lambda layer, x: layer.forward(x),
        lambda layer, x: nn.Linear.forward(layer, x),
        lambda layer, x: nn.Sequential(layer, nn.Linear(2, 4))(x),
        lambda layer, x: torch.compile(nn.Sequential(layer), backend="eager", fullgraph=True)(x),
        lambda layer, x: ThreadPoolExecutor().submit(layer, x).result(),
    ],
    ids=["call", "forward", "class", "parent", "compiled", "thread"],
)
def test_each_way_to_call_is_recorded_once_and_leaves_nothing_behind(call):
    layer = nn.Linear(4, 2)
    before = traces(layer)
    target = Target.from_calls(layer, lambda: [call(layer, randn(rows, 4)) for rows in (2, 3)])
    assert str(target).startswith("recorded 2 calls") and shapes(target) == [2, 3]
    assert traces(layer) == before


def test_an_error_of_the_program_is_raised_as_it_is():
    layer = nn.Linear(4, 2)
    before = traces(layer)
    with pytest.raises(ZeroDivisionError):
        Target.from_calls(layer, lambda: (layer(randn(2, 4)), 1 / 0))
    assert traces(layer) == before


def test_a_forward_that_a_library_has_set_is_recorded_and_kept():
    layer = nn.Linear(4, 2)
    own = layer.forward = lambda x: nn.Linear.forward(layer, x)
    assert shapes(Target.from_calls(layer, lambda: (layer.forward(randn(2, 4)), layer(randn(3, 4))))) == [2, 3]
    assert layer.forward is own


def test_a_scripted_module_is_recorded():
    layer = torch.jit._script.script(nn.Linear(4, 2))
    forward = layer.forward
    assert shapes(Target.from_calls(layer, lambda: (layer.forward(randn(2, 4)), layer(randn(3, 4))))) == [2, 3]
    assert layer.forward is forward


def test_the_program_sees_the_signature_and_may_copy_the_module():
    layer, made = nn.Linear(4, 2), []

    def run():
        assert list(inspect.signature(layer.forward).parameters) == ["input"]
        made.extend([copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))])
        made[0](randn(7, 4))
        layer(randn(2, 4))

    assert shapes(Target.from_calls(layer, run)) == [2]
    assert traces(made[0]) == traces(made[1]) == traces(layer)


def test_arguments_are_recorded_before_the_modules_own_hook_and_outside_its_own_calls():
    class Recursive(nn.Module):
        def forward(self, x):
            return self(x[1:]) if len(x) > 1 else x

    model, x = Recursive(), randn(3, 4)
    model.register_forward_pre_hook(lambda _, args: args[0] * 2)
    target = Target.from_calls(model, lambda: model(x))
    assert torch.equal(target.args[0], x) and not target.more_inputs


def test_what_was_made_under_inference_mode_can_be_trained_with(check):
    class Caching(nn.Linear):
        scale = None

        def forward(self, x):
            if self.scale is None:
                self.scale = torch.arange(1.0, 3.0)
            return super().forward(x) * self.scale

    model = Caching(4, 2)
    with torch.inference_mode():
        target = Target.from_calls(model, lambda: [model(randn(rows, 4)) for rows in (2, 3)], probes=False)
    assert not target.args[0].is_inference()
    assert check(target, training=True).status == "pass"


def test_a_lazy_layer_is_recorded_after_its_class_has_changed():
    layer, before = nn.LazyLinear(2), [dict(vars(kind)) for kind in (nn.LazyLinear, nn.Linear)]
    assert shapes(Target.from_calls(layer, lambda: [layer(randn(rows, 4)) for rows in (2, 3)])) == [2, 3]
    assert [dict(vars(kind)) for kind in (nn.LazyLinear, nn.Linear)] == before
