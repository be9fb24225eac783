"""Candidates that real libraries make. `explain` is tested on the wrong ones."""

import pytest

import rewrites
from torchparity import Target, Tolerance, assert_parity
from torchparity.backends.candidate.backend import Candidate
from torchparity.check.pipeline import run_check
from torchparity.check.workspace import Workspace
from torchparity.models.case_options import CaseOptions
from torchparity.models.transformers import generation


def test_a_merged_lora_passes_and_a_dropped_adapter_fails():
    assert_parity(*rewrites.build_with_lora(), candidate=rewrites.merged, strict=True)
    with pytest.raises(AssertionError, match="fail_accuracy"):
        assert_parity(*rewrites.build_with_lora(), candidate=rewrites.one_adapter_dropped, search="off")


@pytest.mark.parametrize("training", [False, pytest.param(True, marks=pytest.mark.nightly)])
def test_sdpa_passes_for_eager_attention(training):
    assert_parity(*rewrites.build(), candidate=rewrites.sdpa, training=training, strict=True)


def test_only_the_padding_before_a_sequence_may_differ():
    padded = rewrites.tokens()
    padded["attention_mask"][1, :3] = 0
    target = Target(rewrites.llama(), (), padded, more_inputs=[rewrites.tokens(1)], probes=False)
    assert any("padding before" in note for note in assert_parity(target, candidate=rewrites.sdpa)["candidate"].notes)
    with pytest.raises(AssertionError, match="on input 'example'"):
        assert_parity(target, candidate=lambda model: lambda input_ids, attention_mask: model(input_ids))


def test_int8_passes_only_where_the_loss_is_stated():
    data = [rewrites.tokens(seed, rows=20) for seed in range(3)]
    assert_parity(*rewrites.build(), candidate=rewrites.int8, data=data, require="cosine>=0.999")
    with pytest.raises(AssertionError, match="fail_accuracy"):
        assert_parity(*rewrites.build(), candidate=rewrites.int8, search="off")


@pytest.mark.nightly
def test_int8_passes_with_a_tolerance():
    assert_parity(Target(*rewrites.build(), tolerance=Tolerance(0.03, "int8")), candidate=rewrites.int8)


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("build", "candidate", "status"),
    [
        (rewrites.build, rewrites.sdpa, "pass"),
        (rewrites.build, rewrites.epsilon_outside, "fail_accuracy"),
        (rewrites.build_with_lora, rewrites.merged, "pass"),
        (rewrites.build_with_lora, rewrites.one_adapter_dropped, "fail_accuracy"),
    ],
)
def test_generation(build, candidate, status, tmp_path):
    options = CaseOptions(generate=True, max_new_tokens=3)
    built = generation.build(build()[0], "user", options)
    outcome = run_check(built, Candidate.of(candidate), options, Workspace(tmp_path))
    assert outcome.status == status, outcome.detail
