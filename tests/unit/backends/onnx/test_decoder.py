"""Decoders from the model builder of onnxruntime-genai, and others with states, sound and damaged."""

import functools

import onnxruntime
import pytest

import decoders
import genai_decoders
import onnx
from torchparity.backends import registry
from torchparity.check import pipeline
from torchparity.check.outcome import Outcome
from torchparity.check.workspace import Workspace
from torchparity.models.case_options import CaseOptions
from torchparity.models.transformers import generation
from torchparity.results.failure import Steps
from torchparity.workflows.explain.onnx_file import existing

LOSSY = ("cosine>=0.9",)


def nightly(*values):
    return pytest.param(*values, marks=pytest.mark.nightly)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return functools.cache(
        lambda kind, *how: genai_decoders.build(genai_decoders.model(kind), tmp_path_factory.mktemp(kind), *how)
    )


@functools.cache
def shared(kind, options):
    backend = registry.create("export")
    return pipeline.SharedModel(
        lambda: pipeline.load(generation.build(genai_decoders.model(kind), "user", options), backend, options)
    )


@pytest.fixture
def generate(tmp_path):
    def run(kind, file, require=(), *, explain=False):
        options = CaseOptions(generate=True, max_new_tokens=4, require=require)
        backend, workspace = registry.create("onnx-file", file=str(file)), Workspace(tmp_path / "work")
        outcome = pipeline.run_check(shared(kind, options), backend, options, workspace)
        if not explain:
            return outcome
        whole = Outcome(outcome.status, outcome.stage, input=outcome.accuracy.failed_input, wrong=outcome.wrong)
        return existing.investigate(
            shared(kind, options).reference(Steps()), backend, options, workspace, whole, tmp_path
        )

    return run


@pytest.mark.parametrize(
    ("kind", "how", "limit"),
    [
        ("llama", [], "so uneven prompts were padded on the right"),
        ("lfm2", [], "that would enter the state past.0.conv"),
        nightly("gemma2", [], "allocated beforehand, and got 16 positions"),
        nightly("gemma2", ["fp32", "windowed_kv_cache=false"], "padded on the right"),
        nightly("llama", ["fp32", "prune_lm_head=true"], "it returns only the last position's logits"),
    ],
)
def test_a_sound_file_passes_and_its_limit_is_said(built, generate, kind, how, limit):
    outcome = generate(kind, built(kind, *how))
    assert outcome.status == "pass", outcome.detail
    notes = "\n".join(outcome.accuracy.notes)
    assert "cannot take left padding, because its GroupQueryAttention" in notes and limit in notes


@pytest.mark.parametrize(
    ("kind", "fault", "words"),
    [
        ("llama", "the mask is ignored", "a left-padded batch"),
        ("llama", "every row has the longest length", "a left-padded batch"),
        ("lfm2", "the mask is ignored", "a left-padded batch"),
        ("lfm2", "every row has the longest length", "a left-padded batch"),
        ("lfm2", "the state is not updated", "step 2 of 4 is wrong on input 'example'"),
        nightly("gemma2", "the mask is ignored", "a left-padded batch"),
        nightly("gemma2", "a longer window", "is wrong"),
    ],
)
def test_a_damaged_file_fails(built, generate, kind, fault, words):
    outcome = generate(kind, genai_decoders.damaged(built(kind), fault))
    assert outcome.status == "fail_accuracy" and words in outcome.detail, outcome.detail


def test_the_states_may_have_the_names_that_the_hub_gives_them(built, generate, tmp_path):
    model = onnx.load(built("lfm2") / "model.onnx")
    names = {"past.0.conv": "past_conv.0", "present.0.conv": "present_conv.0"}
    for value in (*model.graph.input, *model.graph.output):
        value.name = names.get(value.name, value.name)
    for values in (each for node in model.graph.node for each in (node.input, node.output)):
        values[:] = [names.get(name, name) for name in values]
    onnx.save(model, tmp_path / "model.onnx")
    assert generate("lfm2", tmp_path).status == "pass"


@pytest.mark.nightly
@pytest.mark.parametrize("kind", ["lfm2", "mamba"])
@pytest.mark.parametrize(("fault", "status"), [(None, "pass"), ("a state is lost", "fail_accuracy")])
def test_an_export_with_states_for_one_token_at_a_time(generate, tmp_path, kind, fault, status):
    outcome = generate(kind, decoders.export_recurrent(genai_decoders.model(kind), tmp_path / "model.onnx", fault))
    assert outcome.status == status, outcome.detail


def test_a_folder_may_hold_the_decoder_as_an_ort_file(built, generate, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    onnxruntime.InferenceSession(built("llama") / "model.onnx", options)
    outcome = generate("llama", tmp_path)
    assert outcome.status == "pass", outcome.detail


@pytest.mark.nightly
@pytest.mark.parametrize("kind", ["llama", "gemma2", "lfm2"])
def test_an_int4_file_is_judged_by_a_requirement(built, generate, kind):
    folder = built(kind, "int4")
    assert "The file is quantised" in generate(kind, folder).detail
    sound = generate(kind, folder, ("cosine>=0.7",))
    assert sound.status == "pass", sound.detail
    for fault in ("the mask is ignored", "every row has the longest length"):
        damaged = generate(kind, genai_decoders.damaged(folder, fault), ("cosine>=0.7",))
        assert damaged.status == "fail_accuracy" and "left-padded batch" in damaged.detail, damaged.detail


@pytest.mark.nightly
def test_explain_finds_the_layer_with_wrong_scales(built, generate):
    file = genai_decoders.damaged(built("llama", "int4"), "wrong scales")
    assert generate("llama", file, LOSSY).status == "fail_accuracy"
    findings, notes = generate("llama", file, LOSSY, explain=True)
    assert findings["module"] == "model.layers.0.mlp.down_proj", notes


@pytest.mark.nightly
@pytest.mark.parametrize(("kind", "layer"), [("llama", "mlp.up_proj"), ("lfm2", "feed_forward.w3")])
def test_explain_finds_a_wrong_layer(generate, tmp_path, kind, layer):
    other = genai_decoders.model(kind)
    other.get_submodule(f"model.layers.1.{layer}").weight.data *= 1.05
    findings, notes = generate(kind, genai_decoders.build(other, tmp_path), explain=True)
    assert findings.get("module") == f"model.layers.1.{layer}", (findings, notes)
