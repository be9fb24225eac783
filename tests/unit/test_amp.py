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

from torchparity.errors import UsageError
from torchparity.experiments.amp import kernels, levels, plan, trainer, verdict, worker
from torchparity.experiments.amp.levels import Config
from torchparity.experiments.amp.subject import Subject
from torchparity.results import store
from torchparity.results.record import Status
from torchparity.runner import execute, machine
from torchparity.runner.channel import Task

CPU = torch.device("cpu")
EVERYTHING = plan.Choice(
    opt_levels=levels.OPT_LEVELS,
    loss_scales=levels.LOSS_SCALES,
    keep_batchnorm=levels.KEEP_BATCHNORM,
    optimizers=levels.OPTIMIZERS,
    dtypes=["float16"],
)


def experiment(**chosen):
    one = {"opt_levels": ["O2"], "loss_scales": ["128.0"], "keep_batchnorm": ["False"], "optimizers": ["sgd"]}
    return plan.experiment(dataclasses.replace(EVERYTHING, **one | {"batch_size": 2} | chosen))


class Line:
    exclusive = contextlib.nullcontext

    def __init__(self):
        self.results = []
        self.deliver = self.results.append
        self.working_on = self.stage = lambda _: None


def task_of(planned, folder):
    sizes = {"threads": torch.get_num_threads(), "shared_threads": 1, "memory": 0}
    return Task(entry="", cases=planned.cases, settings=planned.settings, out=folder, scratch=folder, **sizes)


def run(folder, threads=1, **chosen):
    """What a worker does, with the folder that the runner would have made."""
    planned, line = experiment(**chosen), Line()
    stored = store.Run(folder, execute.make_plan(planned, None), machine.environment(threads), line.results)
    store.save(stored)
    worker.run(task_of(planned, folder), line)
    store.save(stored)
    return line.results


@pytest.fixture(scope="module")
def subject():
    return Subject(experiment().cases[0])


@pytest.fixture(scope="module")
def trace(subject):
    return trainer.train(subject, Config("O2", "128.0"), kernels.MultiTensor(), CPU)


def flip(tensor, index=0, bit=0):
    tensor.detach().view(-1).view({2: torch.int16, 4: torch.int32}[tensor.element_size()])[index] ^= 1 << bit


def test_the_plan_has_40_configurations_4_timed_runs_and_8_skips():
    cases = plan.experiment(EVERYTHING).cases
    kinds = Counter("skipped" if Config.of(case).skip_reason else case.backend for case in cases)
    assert kinds == {"sgd": 40, "fused-adam": 4, "skipped": 8}
    assert len({case.case_id for case in cases}) == 52


def test_a_gpu_defaults_to_resnet50_at_batch_128_with_a_card_for_each_process():
    planned = experiment(device="cuda", cards=["cuda:2"], nproc=2, batch_size=None)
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
def test_each_level_has_the_dtypes_that_it_claims(subject, level, keep, halved, half):
    config = Config(level, "1.0", keep, str(half).removeprefix("torch."))
    coach, outputs = trainer.Trainer(subject.module, config, kernels.MultiTensor(), CPU), []
    convolution, norm = coach.module[0]
    convolution.register_forward_hook(lambda _, __, output: outputs.append(output))
    coach.step(*subject.batch(0))
    momentum = coach.optimizer.state[coach.optimizer.param_groups[0]["params"][0]]["momentum_buffer"]
    found = {"outputs": outputs[0], "weights": convolution.weight, "batchnorm": norm.running_mean, "momentum": momentum}
    assert {name: tensor.dtype for name, tensor in found.items()} == {
        name: half if name in halved.split() else torch.float32 for name in found
    }
    assert coach.seen_dtypes() == config.dtypes


def test_master_weights_start_exact_and_the_model_follows_them(subject):
    coach = trainer.Trainer(subject.module, Config("O2", "128.0"), kernels.MultiTensor(), CPU)
    master, original = coach.masters["0.0.weight"], subject.module[0][0].weight
    assert torch.equal(master, original)
    coach.step(*subject.batch(0))
    assert not torch.equal(master, original)
    assert torch.equal(coach.module[0][0].weight, master.half())


def test_a_loss_scale_is_undone_exactly_in_float32(subject):
    plain, scaled = (trainer.train(subject, Config("O0", s), kernels.PerTensor(), CPU) for s in ("1.0", "128.0"))
    assert verdict.mismatch(plain, scaled) is None


@pytest.mark.parametrize("kind", [kernels.MultiTensor, kernels.PerTensor])
@pytest.mark.parametrize(("loss_scale", "after"), [("dynamic", 2.0**39), ("128.0", 2.0**40)])
@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_an_overflow_skips_the_step_and_lowers_only_a_dynamic_scale(subject, level, loss_scale, after, kind):
    coach = trainer.Trainer(subject.module, Config(level, loss_scale), kind(), CPU)
    coach.scale.value = 2.0**40
    before = [weight.clone() for weight in (*coach.module.parameters(), *coach.masters.values())]
    loss, updated = coach.step(*subject.batch(0))
    assert math.isfinite(loss) and not updated
    assert all(map(torch.equal, before, (*coach.module.parameters(), *coach.masters.values())))
    assert coach.scale.value == after and not coach.optimizer.state


def test_a_dynamic_scale_grows_again():
    scale = trainer.LossScale(None)
    for finite in [False] + [True] * trainer.GROWTH_INTERVAL:
        assert scale.value == (trainer.INITIAL_SCALE / 2 if finite else trainer.INITIAL_SCALE)
        scale.update(finite)
    assert scale.value == trainer.INITIAL_SCALE


def test_a_dynamic_scale_gets_steps_until_it_makes_an_update(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "INITIAL_SCALE", 2.0**24)
    (result,) = run(tmp_path, loss_scales=["dynamic"])
    steps = len(result.data["loss_scales"])
    assert result.status == Status.PASS and steps > 5
    assert result.data["skipped_steps"] == list(range(1, steps))


def test_a_run_that_skips_every_step_cannot_pass(tmp_path):
    compared, timed = run(tmp_path, loss_scales=["1e+30"], optimizers=levels.OPTIMIZERS)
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


def test_a_kernel_that_flips_one_bit_fails_the_case(tmp_path, monkeypatch):
    copy = kernels.MultiTensor.copy

    def faulty(self, targets, sources):
        copy(self, targets, sources)
        if targets[0].dtype == torch.float16:
            flip(targets[0])

    monkeypatch.setattr(kernels.MultiTensor, "copy", faulty)
    (result,) = run(tmp_path)
    assert result.status == Status.FAIL_ACCURACY and "step" in result.detail


def test_a_momentum_that_half_precision_cannot_hold_parts_the_two_ways(tmp_path, monkeypatch):
    assert run(tmp_path, opt_levels=["O3"])[0].status == Status.PASS
    monkeypatch.setattr(kernels, "MOMENTUM", 0.9)
    assert run(tmp_path, opt_levels=["O3"])[0].status == Status.FAIL_ACCURACY


def test_autocast_that_is_not_in_use_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_: contextlib.nullcontext())
    (result,) = run(tmp_path, opt_levels=["O1"], keep_batchnorm=["default"])
    assert result.status == Status.FAIL_TO_RUN
    assert result.detail == "O1 should have activations in float16, and had them in float32"


def test_a_baseline_must_match_and_says_when_it_is_from_elsewhere(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    run(old)
    same, absent = run(new, baseline=old, loss_scales=["128.0", "1.0"])
    assert (same.status, same.detail, absent.status) == (Status.PASS, "", Status.INCONCLUSIVE)
    assert "another environment (threads 1 -> 7), and still agrees" in run(new, 7, baseline=old)[0].detail

    stored = store.load(old)
    stored.results[0].data["weights_digest"] = "0"
    store.save(stored)
    assert "the weights differ after step 5" in run(new, baseline=old)[0].detail

    losses = stored.results[0].data["curves"]["multi-tensor"]
    losses[1] = math.nextafter(losses[1], 9)
    store.save(stored)
    (here,), (elsewhere,) = run(new, baseline=old), run(new, 7, baseline=old)
    assert here.status == Status.FAIL_ACCURACY and "step 2" in here.detail and repr(losses[1]) in here.detail
    assert elsewhere.status == Status.INCONCLUSIVE and "another environment" in elsewhere.detail
    with pytest.raises(UsageError, match="has none of these cases"):
        experiment(baseline=old, batch_size=3)


def test_a_folder_of_images_is_trained_on(tmp_path):
    for number in range(6):
        path = tmp_path / "data" / "Train" / f"class {number % 2}" / f"{number}.JPEG"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L" if number else "CMYK", (20 + number, 30), 40 * number).save(path)
        path.with_name("._litter.jpg").write_text("from a Mac")
    (result,) = run(tmp_path / "out", dataset=tmp_path / "data")
    assert result.status == Status.PASS
    assert set(torch.cat([Subject(result).batch(step)[1] for step in range(3)]).tolist()) == {0, 1}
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


def test_a_model_that_does_not_repeat_itself_is_not_blamed_on_the_kernels(tmp_path):
    (tmp_path / "amp_models.py").write_text(MODELS)
    (result,) = run(tmp_path / "out", model=f"{tmp_path}/amp_models.py:restless")
    assert (result.status, result.weights) == (Status.EAGER_TWO_RUNS_DIFFER, "user")
    with pytest.raises(UsageError, match="must be an image classifier"):
        worker.preflight(task_of(experiment(model=f"{tmp_path}/amp_models.py:flat"), tmp_path))


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ({"opt_levels": ["O1"], "optimizers": ["fused-adam"]}, "runs only with --opt-level O2"),
        ({"device": "cuda", "cards": ["cuda:0", "cuda:1"], "nproc": 3}, "needs a card for each process"),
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
