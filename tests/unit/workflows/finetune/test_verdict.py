"""The verdict of ``finetune``, on numbers made up for each of its turns."""

import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchparity.results.record import Status
from torchparity.workflows.finetune import verdict
from torchparity.workflows.finetune.verdict import Curve, Pair, Trained

CURVE = Curve([2.0 - step / 10 for step in range(12)], [1.0] * 12)


def pair(seed, eager, compiled=None, curve=CURVE, before=(2.0, 0.5), loss=0.3):
    """Accuracies at the end, and the compiled arm's curve."""
    theirs = Trained(CURVE, {"loss": 0.3, "accuracy": eager})
    ours = Trained(curve, {"loss": loss, "accuracy": eager if compiled is None else compiled})
    return Pair(seed, dict(zip(("loss", "accuracy"), before, strict=True)), theirs, [CURVE], ours)


def three(**more):
    return [pair(seed, 0.89 + seed / 100, **more) for seed in (1, 2, 3)]


def judge(pairs, dtype="float32", chance=0.5):
    return verdict.judge(pairs, dtype, {"accuracy": chance}, 1000)


def changed(series, step, value):
    values = list(getattr(CURVE, series))
    values[step - 1] = value
    return replace(CURVE, **{series: values})


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(0.6, 1), min_size=2, max_size=8), st.sampled_from(list(verdict.ROUNDING)))
def test_equal_arms_that_learned_always_pass(accuracies, dtype):
    assert judge([pair(seed, value) for seed, value in enumerate(accuracies)], dtype).status == Status.PASS


def test_a_loss_that_parts_early_fails_and_is_named():
    judged = judge(three(curve=changed("losses", 3, 1.801)))
    assert judged.status == Status.FAIL_ACCURACY
    assert "with seed 1, the loss at step 3 is 1.801 against eager's 1.8" in judged.detail


def test_the_allowed_gap_follows_eagers_own_noise_and_the_precision():
    pairs = three(curve=changed("losses", 3, 1.801))
    assert judge(pairs, "amp_fp16").status == Status.PASS
    assert judge([replace(each, jittered=[changed("losses", 2, 1.9005)]) for each in pairs]).status == Status.PASS


def test_a_wrong_size_of_gradient_fails_though_adam_hides_it_from_the_loss():
    assert "gradient's norm at step 1" in judge(three(curve=changed("gradient_norms", 1, 1.01))).detail


def test_one_odd_seed_asks_for_more_and_is_outvoted_by_them():
    odd = pair(4, 0.9, curve=changed("losses", 3, 1.801))
    judged = judge([*three()[:2], odd])
    assert judged.status == Status.INCONCLUSIVE and "--seeds 6" in judged.detail
    assert judge([*three(), odd]).status == Status.PASS


def test_an_overflow_in_one_arm_ends_the_comparison_but_endless_ones_fail():
    once = judge(three(curve=changed("gradient_norms", 4, math.inf)), "amp_fp16")
    assert once.status == Status.PASS and "the first 3 steps" in once.detail
    assert judge(three(curve=changed("gradient_norms", 1, math.inf)), "amp_fp16").status == Status.INCONCLUSIVE
    assert judge(three(curve=replace(CURVE, gradient_norms=[math.nan] * 12)), "amp_fp16").status == Status.FAIL_ACCURACY
    assert judge(three(curve=changed("gradient_norms", 4, math.inf))).status == Status.FAIL_ACCURACY


@pytest.mark.parametrize(
    ("gaps", "status"),
    [
        ((0.002, -0.001, 0.0), Status.PASS),
        ((-0.10, -0.11, -0.09), Status.FAIL_ACCURACY),
        ((0.05, 0.06, 0.05), Status.FAIL_ACCURACY),
        ((-0.04, 0.03, 0.0), Status.INCONCLUSIVE),
    ],
)
def test_final_metrics_are_held_against_eagers_spread(gaps, status):
    judged = judge([pair(seed, 0.9 + seed / 100, 0.9 + seed / 100 + gap) for seed, gap in enumerate(gaps)])
    assert judged.status == status and judged.final["accuracy"].margin == pytest.approx(0.02)
    assert ("run more seeds" in judged.detail) == (status == Status.INCONCLUSIVE)


def test_one_seed_can_fail_but_not_pass():
    judged = judge([pair(1, 0.9)])
    assert judged.status == Status.INCONCLUSIVE and "--seeds 3" in judged.detail
    assert judge([pair(1, 0.9, curve=changed("losses", 1, 3))]).status == Status.FAIL_ACCURACY


def test_a_run_that_learned_nothing_cannot_pass():
    at_chance, no_better = judge(three(), chance=0.9), judge(three(before=(0.3, 0.91)))
    assert at_chance.status == no_better.status == Status.INCONCLUSIVE
    assert "not clearly better than chance" in at_chance.detail and "from 0.3 to 0.3" in no_better.detail


def test_divergence_is_the_fault_of_the_arm_that_diverged():
    assert judge(three(loss=math.nan)).status == Status.FAIL_ACCURACY
    judged = judge([replace(each, eager=each.compiled) for each in three(loss=math.nan)])
    assert judged.status == Status.INCONCLUSIVE and "eager itself diverged" in judged.detail
