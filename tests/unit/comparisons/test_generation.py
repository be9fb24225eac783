"""Generation with a cache, on exports of our own and on existing files."""

import pytest
import torch

import decoders
import onnx
from torchparity.backends import registry
from torchparity.backends.onnx import layout
from torchparity.check import pipeline
from torchparity.check.workspace import Workspace
from torchparity.common.errors import UsageError
from torchparity.models.case_options import CaseOptions
from torchparity.models.transformers import generation
from torchparity.results.failure import Steps
from torchparity.results.record import Performance
from torchparity.workflows.check import performance


@pytest.fixture
def generate(tmp_path):
    def run(model, file=None, **flags):
        options = CaseOptions(**{"generate": True, "max_new_tokens": 20} | flags)
        backend = registry.create("onnx-file", file=str(file)) if file else registry.create("torchscript-onnx")
        run.shared = pipeline.SharedModel(
            lambda: pipeline.load(generation.build(model, "user", options), backend, options)
        )
        return pipeline.run_check(run.shared, backend, options, Workspace(tmp_path / "export"))

    return run


def test_an_export_is_checked_on_every_kind_of_prompt_and_timed(monkeypatch, generate):
    outcome = generate(decoders.mistral())
    assert outcome.status == "pass", outcome.detail
    assert outcome.accuracy.inputs == [
        "example",
        "a left-padded batch of 3 prompts",
        "a one-token prompt",
        "a prompt of 76 tokens",
        "a prompt that reaches past the sliding_window of 60",
        "a second turn of 4 tokens",
    ]
    assert {len(errors) for errors in outcome.accuracy.step_errors.values()} == {20}
    monkeypatch.setattr(Performance, "disturbed", False)  # Other tests run beside this one.
    timed = performance.measure(generate.shared.reference(Steps()), outcome.prepared, 2, 1, "", lambda: None)
    assert timed.eager_generation.first_token_ms.interval and timed.backend_generation.first_token_ms.value > 0


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.nightly) for seed in range(1, 20))])
def test_a_right_file_passes(generate, tmp_path, seed):
    model = decoders.mistral(seed)
    outcome = generate(model, decoders.export_decoder(model, tmp_path / "model.onnx"), seed=seed)
    assert outcome.status == "pass", outcome.detail


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("positions start again", "step 2 of 20 is wrong on input 'example', and the first step is right"),
        ("cached padding is seen", "step 2 of 20 is wrong on input 'a left-padded batch"),
        ("positions stop at 25", "step 19 of 20 is wrong on input 'example'"),
        ("a cache in float16", "step 2 of 20"),
        ("keys and values swapped", "step 2 of 20"),
        ("a later turn starts its positions again", "step 1 of 20 is wrong on input 'a second turn of 4 tokens'"),
        ("no sliding window", "a prompt of 76 tokens"),
    ],
)
def test_a_file_that_goes_wrong_later_fails(generate, tmp_path, fault, words):
    model = decoders.mistral()
    outcome = generate(model, decoders.export_decoder(model, tmp_path / "model.onnx", fault))
    assert outcome.status == "fail_accuracy" and words in outcome.detail
    assert "Prompt: " in outcome.detail and "Eager continues [" in outcome.detail


def test_a_file_for_one_token_at_a_time_gets_no_second_turn(generate, tmp_path):
    model = decoders.mistral()
    decoders.export_decoder(model, tmp_path / "decoder_model.onnx")
    later = onnx.load(decoders.export_decoder(model, tmp_path / "later", "a later turn starts its positions again"))
    later.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 1
    onnx.save(later, tmp_path / "decoder_with_past_model.onnx")
    outcome = generate(model, tmp_path, max_new_tokens=2)
    assert outcome.status == "pass", outcome.detail


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize(("fault", "status"), [(None, "pass"), ("the source's padding is seen", "fail_accuracy")])
def test_a_folder_with_an_encoder(generate, tmp_path, merged, fault, status):
    model = decoders.t5()
    outcome = generate(model, decoders.export_encoder_decoder(model, tmp_path / "onnx", merged=merged, fault=fault))
    assert outcome.status == status, outcome.detail


def test_a_boundary_that_is_too_far_is_reported(generate):
    model = decoders.mistral()
    model.config.update({"sliding_window": 50_000, "max_position_embeddings": 100_000})
    outcome = generate(model, max_new_tokens=2, strict=True)
    assert outcome.status == "inconclusive" and "past the sliding_window of 50000" in outcome.accuracy.unchecked[0]


def test_a_missing_or_unknown_file_or_input_is_named(tmp_path):
    folder = decoders.export_encoder_decoder(decoders.t5(), tmp_path / "onnx")
    assert layout.find(tmp_path) == layout.find(folder / "encoder_model.onnx")
    model = onnx.load(folder / "decoder_model.onnx")
    model.graph.input.append(onnx.helper.make_tensor_value_info("temperature", onnx.TensorProto.FLOAT, [1]))
    onnx.save(model, folder / "decoder_model.onnx")
    for remove, words in (
        ("encoder_model.onnx", "the unknown input 'temperature'"),
        ("decoder_with_past_model.onnx", "needs encoder_model.onnx beside it"),
        ("decoder_model.onnx", "holds decoder_model.onnx. The usual names are decoder_model_merged.onnx"),
    ):
        with pytest.raises(UsageError, match=words):
            layout.find(folder)
        (folder / remove).unlink()


@pytest.mark.parametrize("form", [lambda ids: ids, lambda ids: (ids,), lambda ids: {"input_ids": ids}])
def test_prompts_may_be_given_as_token_ids_without_a_mask(generate, form):
    data = [form(torch.arange(3, 9)[None] + shift) for shift in range(2)]
    outcome = generate(decoders.mistral(), data=data, max_new_tokens=2, search="off")
    assert (outcome.status, outcome.accuracy.quality.examples) == ("pass", 2), outcome.detail


@pytest.mark.parametrize("make", [decoders.mistral, decoders.t5])
def test_eager_is_timed_on_the_same_work_as_the_back_end(make):
    model, fed = make(), []
    own = model.generation_config
    own.update(repetition_penalty=9.0, no_repeat_ngram_size=1, num_beams=2, eos_token_id=list(range(3, 99)))
    side = generation.build(model, "user", CaseOptions(generate=True)).generation
    prompt = side.inputs(dict)["example"]
    del prompt["tokens"]
    greedy = side.decoder().run(prompt, 30).argmax(-1)[0].tolist()
    assert len(set(greedy)) < 29  # A penalty would change it.
    name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    model.register_forward_pre_hook(lambda _, args, kwargs: fed.append(kwargs[name][0, -1].item()), with_kwargs=True)
    side.generate(prompt, 30)
    assert fed[1:] == greedy[:-1] and model.generation_config is own
