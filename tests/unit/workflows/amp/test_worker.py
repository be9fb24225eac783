"""The mixed-precision cross product, in process."""

import contextlib
import dataclasses
import math
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from torchparity.common.errors import UsageError
from torchparity.results import store
from torchparity.results.comparing import compare
from torchparity.results.record import Status
from torchparity.runner import execute, machine
from torchparity.runner.channel import Task
from torchparity.workflows.amp import kernels, levels, plan, trainer, verdict, worker
from torchparity.workflows.amp.levels import Config
from torchparity.workflows.amp.options import AmpOptions
from torchparity.workflows.amp.workload import Workload

CPU = torch.device("cpu")


def experiment(**chosen):
    one = {"opt_level": ["O2"], "loss_scale": ["128.0"], "keep_batchnorm_fp32": ["False"], "optimizer": ["sgd"]}
    return plan.experiment(AmpOptions(**one | {"batch_size": 2} | chosen))


def task_of(planned, folder):
    sizes = {"threads": torch.get_num_threads(), "shared_threads": 1, "memory": 0}
    return Task(entry="", cases=planned.cases, settings=planned.settings, out=folder, scratch=folder, **sizes)


@pytest.fixture
def run(collector):
    """What a worker does, with the folder that the runner would have made."""

    def run(folder, threads=1, **chosen):
        planned, channel = experiment(**chosen), collector()
        stored = store.Run(folder, execute.make_plan(planned, None), machine.environment(threads), channel.results)
        store.save(stored)
        worker.run(task_of(planned, folder), channel)
        store.save(stored)
        return channel.results

    return run


@pytest.fixture(scope="module")
def workload():
    return Workload(experiment().cases[0])


@pytest.fixture(scope="module")
def trace(workload):
    return trainer.train(workload, Config("O2", "128.0"), kernels.MultiTensor(), CPU)


def flip(tensor, index=0, bit=0):
    tensor.detach().view(-1).view({2: torch.int16, 4: torch.int32}[tensor.element_size()])[index] ^= 1 << bit


def test_the_plan_has_40_configurations_4_timed_runs_and_8_skips():
    cases = plan.experiment(AmpOptions()).cases
    kinds = Counter("skipped" if Config.of(case).skip_reason else case.backend for case in cases)
    assert kinds == {"sgd": 40, "fused-adam": 4, "skipped": 8}
    assert len({case.case_id for case in cases}) == 52


def test_a_gpu_defaults_to_resnet50_at_batch_128_with_a_gpu_for_each_process():
    planned = experiment(device=["cuda:2"], nproc=2, batch_size=None)
    assert (planned.cases[0].model, planned.cases[0].batch_size) == ("resnet50", 128)
    assert planned.settings["cards"] == ["cuda:2", "cuda:3"]


def test_the_default_loss_scale_is_dynamic_for_o1_and_o2():
    assert [Config(level).static_scale for level in levels.OPT_LEVELS] == [1.0, None, None, 1.0]


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("level", "keep", "halved"),
    [
        ("O0", "default", ""),
        ("O1", "default", "outputs"),
        ("O2", "default", "outputs weights"),
        ("O2", "False", "outputs weights batchnorm"),
        ("O3", "default", "outputs weights batchnorm momentum"),
        ("O3", "True", "outputs weights momentum"),
    ],
)
def test_each_level_has_the_dtypes_that_it_claims(workload, level, keep, halved, half):
    config = Config(level, "1.0", keep, str(half).removeprefix("torch."))
    one, outputs = trainer.Trainer(workload.module, config, kernels.MultiTensor(), CPU), []
    convolution, norm = one.module[0]
    convolution.register_forward_hook(lambda _, __, output: outputs.append(output))
    one.step(*workload.batch(0))
    momentum = one.optimizer.state[one.optimizer.param_groups[0]["params"][0]]["momentum_buffer"]
    found = {"outputs": outputs[0], "weights": convolution.weight, "batchnorm": norm.running_mean, "momentum": momentum}
    assert {name: tensor.dtype for name, tensor in found.items()} == {
        name: half if name in halved.split() else torch.float32 for name in found
    }
    assert one.seen_dtypes() == config.dtypes


def test_master_weights_start_exact_and_the_model_follows_them(workload):
    one = trainer.Trainer(workload.module, Config("O2", "128.0"), kernels.MultiTensor(), CPU)
    master, original = one.masters["0.0.weight"], workload.module[0][0].weight
    assert torch.equal(master, original)
    one.step(*workload.batch(0))
    assert not torch.equal(master, original)
    assert torch.equal(one.module[0][0].weight, master.half())


def test_a_loss_scale_is_undone_exactly_in_float32(workload):
    plain, scaled = (trainer.train(workload, Config("O0", s), kernels.PerTensor(), CPU) for s in ("1.0", "128.0"))
    assert verdict.mismatch(plain, scaled) is None


@pytest.mark.parametrize("kind", [kernels.MultiTensor, kernels.PerTensor])
@pytest.mark.parametrize(("loss_scale", "after"), [("dynamic", 2.0**39), ("128.0", 2.0**40)])
@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_an_overflow_skips_the_step_and_lowers_only_a_dynamic_scale(workload, level, loss_scale, after, kind):
    one = trainer.Trainer(workload.module, Config(level, loss_scale), kind(), CPU)
    one.scale.value = 2.0**40
    before = [weight.clone() for weight in (*one.module.parameters(), *one.masters.values())]
    loss, updated = one.step(*workload.batch(0))
    assert math.isfinite(loss) and not updated
    assert all(map(torch.equal, before, (*one.module.parameters(), *one.masters.values())))
    assert one.scale.value == after and not one.optimizer.state


def test_a_dynamic_scale_grows_again():
    scale = trainer.LossScale(None)
    for finite in [False] + [True] * trainer.GROWTH_INTERVAL:
        assert scale.value == (trainer.INITIAL_SCALE / 2 if finite else trainer.INITIAL_SCALE)
        scale.update(finite)
    assert scale.value == trainer.INITIAL_SCALE


def test_a_dynamic_scale_gets_steps_until_it_makes_an_update(run, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "INITIAL_SCALE", 2.0**24)
    (result,) = run(tmp_path, loss_scale=["dynamic"])
    steps = len(result.data.loss_scales)
    assert result.status == Status.PASS and steps > 5
    assert result.data.skipped_steps == list(range(1, steps))


def test_a_run_that_skips_every_step_cannot_pass(run, tmp_path):
    compared, timed = run(tmp_path, loss_scale=["1e+18"], optimizer=list(levels.OPTIMIZERS))
    assert (compared.status, timed.status) == (Status.INCONCLUSIVE, Status.FAIL_TO_RUN)
    assert "all 5 steps overflowed" in compared.detail


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.data())
def test_any_one_flipped_bit_of_the_weights_is_named(trace, data):
    name = data.draw(st.sampled_from(list(trace.parameters)))
    changed = trace.parameters[name].clone()
    index = data.draw(st.integers(0, changed.numel() - 1))
    flip(changed, index, data.draw(st.integers(0, 14)))
    other = dataclasses.replace(trace, parameters=trace.parameters | {name: changed})
    assert f"after step 5, in {name}[{index}]" in verdict.mismatch(trace, other)
    assert name in verdict.ranks_mismatch([verdict.shared_state(trace), verdict.shared_state(other)])


def test_a_mismatch_names_the_first_step_and_both_values(trace):
    losses = [*trace.losses[:2], *(math.nextafter(loss, 9) for loss in trace.losses[2:])]
    assert verdict.mismatch(trace, dataclasses.replace(trace, losses=losses)) == (
        f"the loss differs at step 3: {trace.losses[2]!r} (multi-tensor) against {losses[2]!r} (per-tensor)"
    )
    assert "overflow check differs at step 5" in verdict.mismatch(trace, dataclasses.replace(trace, skipped=[5]))


def test_a_kernel_that_flips_one_bit_fails_the_case(run, tmp_path, monkeypatch):
    copy = kernels.MultiTensor.copy

    def faulty(self, targets, sources):
        copy(self, targets, sources)
        if targets[0].dtype == torch.float16:
            flip(targets[0])

    monkeypatch.setattr(kernels.MultiTensor, "copy", faulty)
    (result,) = run(tmp_path)
    assert result.status == Status.FAIL_ACCURACY and "step" in result.detail


def test_a_momentum_that_half_precision_cannot_hold_parts_the_two_ways(run, tmp_path, monkeypatch):
    assert run(tmp_path, opt_level=["O3"])[0].status == Status.PASS
    monkeypatch.setattr(kernels, "MOMENTUM", 0.9)
    assert run(tmp_path, opt_level=["O3"])[0].status == Status.FAIL_ACCURACY


def test_autocast_that_is_not_in_use_fails(run, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_: contextlib.nullcontext())
    (result,) = run(tmp_path, opt_level=["O1"], keep_batchnorm_fp32=["default"])
    assert result.status == Status.FAIL_TO_RUN
    assert result.detail == "O1 should have activations in float16, and had them in float32"


def test_a_baseline_must_match_and_says_when_it_is_from_elsewhere(run, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    run(old)
    same, absent = run(new, baseline=old, loss_scale=["128.0", "1.0"])
    assert (same.status, same.detail, absent.status) == (Status.PASS, "", Status.INCONCLUSIVE)
    assert "another environment (threads 1 -> 7), and still agrees" in run(new, 7, baseline=old)[0].detail

    stored = store.load(old)
    data = stored.results[0].data.model_copy(update={"weights_digest": "0"})
    stored.results[0] = stored.results[0].model_copy(update={"data": data})
    store.save(stored)
    assert "the weights differ after step 5" in run(new, baseline=old)[0].detail

    losses = stored.results[0].data.curves["multi-tensor"]
    losses[1] = math.nextafter(losses[1], 9)
    store.save(stored)
    (here,), (elsewhere,) = run(new, baseline=old), run(new, 7, baseline=old)
    assert here.status == Status.FAIL_ACCURACY and "step 2" in here.detail and repr(losses[1]) in here.detail
    assert elsewhere.status == Status.INCONCLUSIVE and "another environment" in elsewhere.detail
    assert not compare.compare(store.load(old), store.load(new)).changes[1:], "only the status, between environments"
    run(new)
    (moved,) = compare.compare(store.load(old), store.load(new)).failing
    assert (moved.kind, "step 2" in moved.message) == ("moved", True)
    with pytest.raises(UsageError, match="has none of these cases"):
        experiment(baseline=old, batch_size=3)


def test_a_folder_of_images_is_trained_on(run, tmp_path):
    for number in range(6):
        path = tmp_path / "data" / "Train" / f"class {number % 2}" / f"{number}.JPEG"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L" if number else "CMYK", (20 + number, 30), 40 * number).save(path)
        path.with_name("._litter.jpg").write_text("from a Mac")
    (result,) = run(tmp_path / "out", dataset=tmp_path / "data")
    assert result.status == Status.PASS
    assert set(torch.cat([Workload(result).batch(step)[1] for step in range(3)]).tolist()) == {0, 1}
    path.write_text("not an image")
    with pytest.raises(UsageError, match=r"cannot read the image .*5\.JPEG"):
        worker.preflight(task_of(experiment(dataset=tmp_path / "data"), tmp_path))


MODELS = """
import random, torch
from torch import nn

class Restless(nn.Module):
    noise = random.Random(0)
    def forward(self, x):
        return x * Restless.noise.random()

def restless():
    return nn.Sequential(nn.Flatten(), nn.Linear(12, 3), Restless()), (torch.zeros(1, 3, 2, 2),)

def flat():
    return nn.Linear(4, 3), (torch.zeros(1, 4),)
"""


def test_a_model_that_does_not_repeat_itself_is_not_blamed_on_the_kernels(run, tmp_path):
    (tmp_path / "amp_models.py").write_text(MODELS)
    (result,) = run(tmp_path / "out", model=f"{tmp_path}/amp_models.py:restless")
    assert (result.status, result.weights) == (Status.EAGER_TWO_RUNS_DIFFER, "user")
    with pytest.raises(UsageError, match="must be an image classifier"):
        worker.preflight(task_of(experiment(model=f"{tmp_path}/amp_models.py:flat"), tmp_path))


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ({"opt_level": ["O1"], "optimizer": ["fused-adam"]}, "runs only with --opt-level O2"),
        ({"device": ["cuda:0", "cuda:1"], "nproc": 3}, "needs a GPU for each process"),
        ({"model": "missing.py:build"}, "unknown file"),
    ],
)
def test_a_bad_selection_is_refused(chosen, message):
    with pytest.raises(UsageError, match=message):
        experiment(**chosen)


@pytest.mark.parametrize("text", ["0", "-1", "nan", "inf", "large"])
def test_a_bad_loss_scale_is_refused(text):
    with pytest.raises(UsageError, match="--loss-scale takes"):
        levels.parse_loss_scale(text)
