import re

import pytest
import torch
import transformers

from torchparity import Axis, Target, Tolerance
from torchparity.errors import UsageError
from torchparity.models import catalogue, loading, names, operator_samples, operator_table, subject
from torchparity.models.catalogue import Entry
from torchparity.models.recipe import Recipe

TINY = {"vocab_size": 50, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 3, "intermediate_size": 8}


def test_the_suites_are_whole_and_name_real_architectures():
    assert [len(catalogue.suite(name)) for name in catalogue.SUITES] == [54, 65, 24]
    for name in catalogue.SUITES:
        for model, entry in catalogue.suite(name).items():
            loading.check_name(f"{entry.library}:{entry.architecture}")
            assert catalogue.cost(name, model, name == "huggingface").parameters, model


def test_the_operator_table_matches_this_torch():
    table = operator_table.table()
    assert table.keys() == operator_samples.database().keys(), "run tools/update_operator_table.py"
    assert sum(row.pull_request and "float32" in row.dtypes for row in table.values()) >= 150
    assert all(bool(row.excluded) != bool(row.dtypes) for row in table.values())


def test_operator_samples_are_capped_and_seeded():
    first, again = (operator_samples.samples("nn.functional.conv2d", torch.float32, "cpu") for _ in range(2))
    assert len(first) <= operator_table.MAX_SAMPLES
    assert all(torch.equal(a.inputs.args[0], b.inputs.args[0]) for a, b in zip(first, again, strict=True))
    assert not torch.equal(first[0].inputs.args[0], first[0].second.args[0])


@pytest.mark.parametrize("task", ["MaskedLM", "QuestionAnswering", "SequenceClassification", "TokenClassification"])
def test_text_models_get_padding_and_labels(task):
    entry = Entry(library="hf", architecture=f"BertFor{task}", config=TINY, seq_len=16)
    target = loading.builder("hf").build(entry, Recipe(batch_size=2, training=True, reduced=True)).target
    assert target.module.config.num_hidden_layers == 2
    assert 0 < target.kwargs["attention_mask"].float().mean() < 1
    assert target.module(**target.kwargs).loss.isfinite()


def test_conditioning_makes_outputs_large_and_seeded():
    outputs = []
    for seed in (0, 0, 1):
        target = loading.load("timm:lcnet_050", None, Recipe(seed=seed)).target
        outputs.append(target.module.eval()(*target.args))
    assert outputs[0].abs().max() > 1e-2
    assert torch.equal(outputs[0], outputs[1]) and not torch.equal(outputs[0], outputs[2])


def test_reduced_drops_repeated_blocks():
    entry = catalogue.suite("torchbench")["resnet152"]
    assert loading.count_parameters(entry, Recipe(reduced=True)) < loading.count_parameters(entry, Recipe()) / 2


def test_a_folder_loads_its_own_weights_unaltered(tmp_path):
    config = transformers.ViTConfig(image_size=16, patch_size=8, **TINY)
    saved = transformers.ViTForImageClassification(config)
    saved.save_pretrained(tmp_path)
    loading.check_name(f"hf:{tmp_path}")
    built = loading.load(f"hf:{tmp_path}", None, Recipe())
    assert built.weights == "pretrained"
    assert built.target.kwargs["pixel_values"].shape == (1, 3, 16, 16)
    assert all(torch.equal(value, saved.state_dict()[key]) for key, value in built.target.module.state_dict().items())


def test_a_saved_image_model_gets_the_size_that_its_processor_crops_to(tmp_path):
    transformers.Dinov2Model(transformers.Dinov2Config(image_size=64, patch_size=8, **TINY)).save_pretrained(tmp_path)
    crop = '{"do_center_crop": true, "crop_size": {"height": 16, "width": 24}}'
    (tmp_path / "preprocessor_config.json").write_text(crop)
    assert loading.load(f"hf:{tmp_path}", None, Recipe()).target.kwargs["pixel_values"].shape == (1, 3, 16, 24)


def test_real_weights_are_never_replaced_by_random_ones(tmp_path):
    with pytest.raises(UsageError, match="no real weights are known"):
        loading.load("hf:MegatronBertForCausalLM", None, Recipe(pretrained=True))
    transformers.BertModel(transformers.BertConfig(**TINY)).save_pretrained(tmp_path)
    transformers.BertConfig(**TINY | {"num_hidden_layers": 4}, architectures=["BertModel"]).save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="lacks weights"):
        loading.load(f"hf:{tmp_path}", None, Recipe())


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("timm:lcnet_05", "'lcnet_050'"),
        ("torchvision:resnet_18", "'resnet18'"),
        ("hf:BertForMaskLM", "'BertForMaskedLM'"),
        ("tim:resnet18", "'timm'"),
        ("modle.py:build", "'model.py'"),
        ("model.py:biuld", "'build'"),
        ("model:biuld", "'build'"),
        ("model.py", "'model.py:build'"),
        ("hf:.", "no class, model folder or reachable hub id"),
    ],
)
def test_a_misspelt_target_gets_the_nearest_name(text, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text("def build(): ...")
    with pytest.raises(UsageError, match=re.escape(words)):
        names.check(text)
        loading.check_name(text)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (torch.nn.ReLU(), "a target returns"),
        ((torch.relu, ()), "must be a torch.nn.Module"),
        ((torch.nn.ReLU(), {"input": 1}), "give keyword arguments third"),
        (Target(torch.nn.ReLU(), (torch.ones(2),), dynamic_axes=[Axis("n", {"inptu": 0})]), "Did you mean 'input'"),
        (Target(torch.nn.ReLU(), (torch.ones(2),), dynamic_axes=[Axis("n", {0: 1})]), "no dimension 1"),
    ],
)
def test_a_malformed_target_is_named(value, words):
    with pytest.raises(UsageError, match=words):
        subject.prepare(subject.as_target(value))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Tolerance(0.1, " "),
        lambda: Tolerance(2, "why"),
        lambda: Axis("n", {}),
        lambda: Axis("n", {0: 0}, min=4, max=2),
        lambda: Target(torch.nn.ReLU(), tolerance=0.01),
        lambda: Target(torch.nn.ReLU(), dynamic_axes={"input": {0: "batch"}}),
        lambda: Target(torch.nn.ReLU(), more_inputs={"input": torch.ones(2)}),
    ],
)
def test_public_values_check_themselves(make):
    with pytest.raises(ValueError, match=r"tolerance|axis|Axis|more_inputs"):
        make()
