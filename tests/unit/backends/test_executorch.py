"""The back end `executorch` and `--pte`. All but the first test run in `nox -s executorch`."""

import copy
import json
import sys

import numpy as np
import pytest
import torch
from torch import nn, randn

from torchparity import Axis, Target
from torchparity.backends import registry
from torchparity.backends.diagnosis import Rerun
from torchparity.common.errors import UsageError

needs_executorch = pytest.mark.executorch


def test_without_executorch_the_error_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "executorch", None)
    (tmp_path / "m.pte").touch()
    for backend in (registry.create("executorch"), registry.create("pte-file", file=str(tmp_path / "m.pte"))):
        with pytest.raises(UsageError, match=r"pip install '\.\[executorch\]'"):
            backend.validate_for("cpu")


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x, power, *, batch):
        scores = (self.layer(x) * batch["scale"] - batch["shift"]) ** power
        return {"scores": scores, "best": x.argmax(1), "negated": -scores, "rows": x.shape[0], "nothing": None}


def mixed(model=None, **axis):
    batch = {"scale": randn(4), "shift": randn(4)}
    return Target(model or Mixed(), (randn(3, 4), 2), {"batch": batch}, dynamic_axes=[Axis("rows", {"x": 0}, **axis)])


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.full((3,), 5.0))

    def forward(self, x):
        return self.total.add_(x) * 2


def write(path, model, args, kwargs=None, *, shapes=None, delegated=True, **config):
    """A file as a user makes it."""
    from executorch import exir
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    program = torch.export.export(model, args, kwargs, dynamic_shapes=shapes)
    edge = exir.to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()] if delegated else None)
    lowered = edge.to_executorch(exir.ExecutorchBackendConfig(**config))
    path.write_bytes(lowered.buffer)
    lowered.write_tensor_data_to_file(path.parent)
    return registry.create("pte-file", file=str(path))


@needs_executorch
def test_a_model_passes_at_every_size_and_so_does_the_file_that_was_kept(check, tmp_path):
    target = mixed(min=2, max=9)
    outcome = check(target, backend="executorch")
    assert (outcome.status, sorted(outcome.accuracy.dynamic_axes["rows"])) == ("pass", [*range(2, 10)]), outcome.detail
    stats = outcome.compilation.stats
    assert 0 < stats["delegated_operators"] < stats["operators"]
    (note,) = outcome.accuracy.notes
    assert note.startswith(f"XNNPACK runs {stats['delegated_operators']} of {stats['operators']}") and "argmax" in note
    kept = registry.create("pte-file", file=str(tmp_path / "export" / "model.pte"))
    assert check(target, backend=kept).status == "pass"


@needs_executorch
def test_the_portable_kernels_run_alone_and_an_open_axis_gets_an_end(check):
    outcome = check(mixed(), backend=registry.create("executorch", delegate="none"))
    assert (outcome.status, max(outcome.accuracy.dynamic_axes["rows"])) == ("pass", 12), outcome.detail
    assert outcome.accuracy.notes == ["the back end is built for rows up to 12, so no larger size was checked"]
    assert outcome.compilation.stats["delegated_operators"] == 0


@needs_executorch
def test_an_open_axis_has_room_for_the_data(check, tmp_path):
    np.savez(tmp_path / "data.npz", input=randn(60, 4).numpy())
    options = {"data": str(tmp_path / "data.npz"), "data_batch_size": 50, "shapes": "dynamic_batch"}
    outcome = check(nn.Linear(4, 2), randn(2, 4), backend="executorch", **options)
    assert (outcome.status, max(outcome.accuracy.dynamic_axes["batch"])) == ("pass", 50), outcome.detail


@needs_executorch
def test_an_input_may_be_written_to_or_channels_last(check):
    assert check(lambda x, y: x.mul_(2).sum() + y, randn(3), randn(3), backend="executorch").status == "pass"
    image = randn(2, 3, 5, 4).contiguous(memory_format=torch.channels_last)
    assert check(nn.Conv2d(3, 2, 2), image, backend="executorch").status == "pass"


@needs_executorch
def test_the_first_values_of_a_buffer_are_lost_unless_they_are_stored(check):
    lost = check(Counting(), randn(3), backend="executorch")
    assert lost.status == "fail_accuracy" and "writes to (total)" in " ".join(lost.accuracy.notes)
    assert "a start from other values than zeros was not checked for total" in lost.accuracy.unchecked
    assert check(Counting(), randn(3), backend=registry.create("executorch", initialize_buffers=True)).status == "pass"


@needs_executorch
@pytest.mark.parametrize(
    ("function", "lacking"),
    [
        (torch.sort, "ExecuTorch has no kernel for aten::sort.values"),
        (torch.special.bessel_j0, "ExecuTorch cannot lower aten.special_bessel_j0.default, which is no Core ATen"),
    ],
)
def test_it_names_the_operator_that_it_lacks(check, function, lacking):
    assert check(function, randn(5), backend="executorch").cause.lacking.startswith(lacking)


@needs_executorch
@pytest.mark.parametrize(("model", "stage"), [(Counting(), "lowering"), (torch.sort, "runtime_kernel")])
def test_a_fault_is_placed_in_lowering_or_in_the_runtime(check, model, stage):
    x, backend = randn(3), registry.create("executorch")
    fault = check(model, x, backend=backend)

    def rerun(label, other):
        outcome = check(model, x, backend=other)
        return Rerun(outcome.is_like(fault), outcome.is_right, outcome.status, outcome.stage, outcome.detail)

    assert backend.later_stage(fault.stage, rerun)[0] == stage


@needs_executorch
def test_explain_blames_the_delegate_and_its_reproducer_fails(cli):
    """XNNPACK takes the scale of a bilinear resize from the two sizes, and not from the factor."""
    cli.write(
        "model.py",
        """
        import torch

        def build():
            return torch.nn.Upsample(scale_factor=1.7, mode="bilinear"), (torch.randn(2, 3, 4, 4),)
        """,
    )
    cli("explain", "model.py:build", "--backend", "executorch", "--out", "out", code=1)
    found = json.loads((cli.folder / "out/explain.json").read_text())
    assert (found["stage"], found["operator"]) == ("delegate", "aten.upsample_bilinear2d")
    assert found["reproducer"] and not found["reproducer_needs"]


@needs_executorch
def test_a_call_that_fails_does_not_spoil_the_next(tmp_path):
    from torchparity.backends.executorch import Method

    write(tmp_path / "m.pte", nn.Sequential(nn.Embedding(3, 2), nn.Tanh()), (torch.tensor([1]),))
    method = Method(tmp_path / "m.pte", 1, 1)
    with pytest.raises(RuntimeError):
        method(torch.tensor([7]))
    assert method(torch.tensor([2]))[0].shape == (1, 2)


@needs_executorch
def test_a_file_is_called_as_it_was_exported_and_as_far_as_it_goes(check, tmp_path):
    target = mixed()
    batch = dict(reversed(target.kwargs["batch"].items()))
    shapes = {"x": {0: torch.export.Dim("rows", max=7)}, "power": None, "batch": dict.fromkeys(batch)}
    file = write(tmp_path / "m.pte", target.module, target.args, {"batch": batch}, shapes=shapes)
    outcome = check(target, backend=file)
    assert (outcome.status, max(outcome.accuracy.dynamic_axes["rows"])) == ("pass", 7), outcome.detail
    assert not outcome.prepared.pairing and not outcome.prepared.is_quantised
    assert 0 < outcome.compilation.stats["delegated_operators"] < outcome.compilation.stats["operators"]
    assert check(mixed(target.module, max=8), backend=file).status == "fail_to_run"
    static = check(Target(target.module, target.args, target.kwargs), backend=file)
    assert "takes other sizes too" in " ".join(static.accuracy.unchecked)
    target.module.layer.bias.data += 1e-3
    assert check(target, backend=file).status == "fail_accuracy"
    assert "the target gives input" in check(nn.Linear(4, 4), randn(3, 4), backend=file).detail


@needs_executorch
def test_the_weights_beside_a_file_are_a_part_of_it(check, tmp_path):
    model, x = nn.Linear(4, 2), randn(3, 4)
    file = write(tmp_path / "m.pte", model, (x,), delegated=False, external_constants=lambda node: "m")
    outcome = check(model, x, backend=file)
    assert (outcome.status, [path.name for path in outcome.prepared.files]) == ("pass", ["m.pte", "m.ptd"])


@needs_executorch
def test_a_quantised_file_is_known_by_what_its_delegate_holds(check, tmp_path):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    model, x = nn.Linear(16, 8), randn(9, 16)
    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True)
    observed = prepare_pt2e(
        torch.export.export(model, (x,)).module(), xnnpack_quantizer.XNNPACKQuantizer().set_global(config)
    )
    observed(x)
    file = write(tmp_path / "m.pte", convert_pt2e(observed), (x,))
    assert "The file is quantised" in check(model, x, backend=file).detail


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, x):
        y = self.layer(x)
        return y * torch.rsqrt((y * y).mean(-1, keepdim=True) + 1e-3)


@needs_executorch
def test_a_float16_file_needs_no_flag_and_its_overflow_fails(check, tmp_path):
    model, x = Normed(), randn(4, 16)
    file = write(tmp_path / "m.pte", copy.deepcopy(model).half(), (x.half(),))
    sound = check(model, x, backend=file)
    assert (sound.status, sound.accuracy.precision) == ("pass", "float16"), sound.detail
    assert check(model, x * 800, backend=file).status == "fail_accuracy"


@needs_executorch
def test_a_bad_file_or_method_is_refused_before_the_run(tmp_path):
    path, cpu = tmp_path / "m.pte", torch.device("cpu")
    file = write(path, nn.Linear(4, 2), (randn(3, 4),))
    with pytest.raises(UsageError, match="Did you mean 'forward'"):
        registry.preflight(file.model_copy(update={"method": "forwards"}), cpu)
    whole = path.read_bytes()
    for content, words in [
        (whole.replace(b"XnnpackBackend", b"AnotherBackend"), "delegated to AnotherBackend"),
        (whole[:100], "is damaged"),
        (whole[:-40], "is damaged"),
        (b"weights", "not an ExecuTorch program"),
    ]:
        path.write_bytes(content)
        with pytest.raises(UsageError, match=words):
            registry.preflight(file, cpu)
