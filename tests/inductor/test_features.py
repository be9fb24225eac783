"""Fusion, mutation, dynamic shapes, graph breaks, freezing, precision and optimizers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from torchparity import Axis, Target


def kernels():
    """How many loops inductor has generated in this worker since the last call."""
    from torch._inductor import metrics

    count = metrics.generated_kernel_count
    metrics.reset()
    return count


FUSIONS = {
    "pointwise_chain": lambda x, y: (x * y + 1).relu().sigmoid() - y,
    "pointwise_into_reduction": lambda x, y: (x - y).square().sum(1),
    "siblings": lambda x, y: (x + y, x * y),
}


@pytest.mark.parametrize("name", FUSIONS)
def test_fusion_gives_one_kernel(parity, name):
    class Model(nn.Module):
        forward = staticmethod(FUSIONS[name])

    first, second = ((randn(8, 32), randn(8, 32)) for _ in range(2))
    kernels()
    # The search would have further kernels built, for other strides.
    parity(Target(Model(), first, more_inputs=[second], probes=False), options={"fx_graph_cache": False})
    assert kernels() == 1


def test_hand_written_attention(parity):
    def attend(q, k, v):
        return (q @ k.transpose(-2, -1)).div(8**0.5).softmax(-1) @ v

    parity(attend, *(randn(2, 2, 5, 8) for _ in range(3)))


def add_in_place(x, y):
    x.add_(y)
    return x * 2


def write_to_a_view(x, y):
    x[:, 1:5].mul_(y[:, :4])
    return x.sum(0)


def swap(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)
    return x - y


def shift_rows(x, y):
    x[1:] = x[:-1].clone()
    return x + y


MUTATIONS = {function.__name__: function for function in (add_in_place, write_to_a_view, swap, shift_rows)}


@pytest.mark.parametrize("name", MUTATIONS)
def test_mutation(parity, name):
    outcome = parity(MUTATIONS[name], randn(4, 32), randn(4, 32))
    assert outcome.accuracy.outputs > 1  # the changed argument too


def test_one_tensor_passed_twice(parity):
    x = randn(4, 32)
    parity(add_in_place, x, x)


@pytest.mark.parametrize("second_call", ["overlapping", "apart"])
def test_arguments_that_overlap(parity, second_call):
    class Model(nn.Module):
        def forward(self, x, y):
            x.mul_(2)
            return y + 1

    def overlapping():
        base = randn(6, 32)
        return base[:4], base[2:]

    second = overlapping() if second_call == "overlapping" else (randn(4, 32), randn(4, 32))
    parity(Target(Model(), overlapping(), more_inputs=[second], probes=False))


def test_strided_arguments(parity):
    parity(lambda x, y: x * y, randn(32, 4).t(), randn(4, 64)[:, ::2])


def test_dynamic_batch_compiles_once(parity):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Flatten(0))
    outcome = parity(model, randn(3, 8), shapes="dynamic_batch")
    assert {1, 3, 6} < set(outcome.accuracy.dynamic_axes["batch"])
    assert outcome.compilation.stats["unique_graphs"] == 2  # torch.compile always compiles size 1 apart.


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
def test_dynamic_length_compiles_once(parity, training):
    class Model(nn.Module):
        def forward(self, x):
            return (x @ x.mT).softmax(-1).mean(1) / x.shape[1]

    target = Target(Model(), (randn(2, 6, 4),), dynamic_axes=[Axis("length", {"x": 1}, sizes=[3, 17, 40])])
    assert parity(target, training=training).compilation.stats["unique_graphs"] == 1


def prints(x):
    y = x.sin()
    print("between two graphs")
    return y.cos()


def branches_on_a_value(x):
    return x.sin() if x.sum() > 0 else x.cos()


def branches_on_a_shape(x):
    return x.sin() if len(x) > 2 else x.cos()


# Each function with its graph breaks and graphs. Both sides of a branch on a value are reached.
BREAKS = {"prints": (prints, 1, 2), "value": (branches_on_a_value, 1, 3), "shape": (branches_on_a_shape, 0, 1)}


@pytest.mark.parametrize("name", BREAKS)
def test_graph_breaks(parity, name):
    function, breaks, graphs = BREAKS[name]

    class Model(nn.Module):
        forward = staticmethod(function)

    stats = parity(Model(), randn(4, 8)).compilation.stats
    assert (stats["graph_breaks"], stats["unique_graphs"]) == (breaks, graphs)


def test_cond_is_one_graph(parity):
    parity(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), randn(4, 8), fullgraph=True)


def convolutions():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 36, 5))


def test_freezing_folds_batch_norm(parity):
    parity(convolutions(), randn(2, 3, 8, 8), freezing=True, options={"fx_graph_cache": False})
    assert torch._dynamo.utils.counters["inductor"]["binary_folding"] > 0


def test_channels_last(parity):
    parity(convolutions(), randn(2, 3, 8, 8), channels_last=True)


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("dtype", ["amp_bf16", "amp_fp16", "bfloat16"])
def test_half_precision(parity, dtype, training):
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 8))
    outcome = parity(model, randn(6, 16), dtype=dtype, training=training)
    assert outcome.accuracy.precision == ("float16" if dtype == "amp_fp16" else "bfloat16")


@pytest.mark.parametrize("foreach", [False, True], ids=["single", "foreach"])
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_optimizer_step(parity, optimizer, foreach):
    """The step's only result is what it writes to its arguments."""
    from torch.optim.adam import adam
    from torch.optim.sgd import sgd

    def step(weights, gradients, first, second, counts):
        common = {"foreach": foreach, "lr": 0.1, "weight_decay": 0.01, "maximize": False}
        if optimizer == "sgd":
            sgd(weights, gradients, first, momentum=0.9, dampening=0.0, nesterov=False, **common)
        else:
            adam(
                weights, gradients, first, second, [], counts, amsgrad=False, beta1=0.9, beta2=0.99, eps=1e-8, **common
            )

    def state():
        draw = [[randn(4, 19), randn(7)] for _ in range(4)]
        return (*draw[:3], [F.softplus(value) for value in draw[3]], [torch.tensor(3.0), torch.tensor(3.0)])

    class Model(nn.Module):
        forward = staticmethod(step)

    outcome = parity(Target(Model(), state(), more_inputs=[state()], probes=False))
    assert outcome.accuracy.outputs >= 5
