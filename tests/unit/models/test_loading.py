import re

import pytest
import torch
import transformers

from torchparity.common.errors import UsageError
from torchparity.models import loading, names
from torchparity.models.case_options import CaseOptions
from torchparity.models.suites import catalogue
from torchparity.models.suites.catalogue import Entry

TINY = {"vocab_size": 50, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 3, "intermediate_size": 8}


@pytest.mark.parametrize("task", ["MaskedLM", "QuestionAnswering", "SequenceClassification", "TokenClassification"])
def test_text_models_get_padding_and_labels(task):
    entry = Entry(library="hf", architecture=f"BertFor{task}", config=TINY, seq_len=16)
    target = loading.builder("hf").build(entry, CaseOptions(batch_size=2, training=True, reduced=True)).target
    assert target.module.config.num_hidden_layers == 2
    assert 0 < target.kwargs["attention_mask"].float().mean() < 1
    assert target.module(**target.kwargs).loss.isfinite()


def test_conditioning_makes_outputs_large_and_seeded():
    outputs = []
    for seed in (0, 0, 1):
        target = loading.load("timm:lcnet_050", CaseOptions(seed=seed)).target
        outputs.append(target.module.eval()(*target.args))
    assert outputs[0].abs().max() > 1e-2
    assert torch.equal(outputs[0], outputs[1]) and not torch.equal(outputs[0], outputs[2])


def test_reduced_drops_repeated_blocks():
    entry = catalogue.entries("torchbench")["resnet152"]
    assert (
        loading.count_parameters(entry, CaseOptions(reduced=True)) < loading.count_parameters(entry, CaseOptions()) / 2
    )


@pytest.mark.parametrize("name", ["ese_vovnet19b_dw", "res2next50", "twins_pcpvt_small"])
def test_reduced_keeps_the_blocks_that_a_model_needs(name):
    entry = Entry(library="timm", architecture=name)
    with torch.device("meta"):
        module = loading.builder("timm").construct(entry, CaseOptions(reduced=True)).eval()
        assert module(torch.empty(1, 3, 224, 224)).shape == (1, 1000)
    if name != "ese_vovnet19b_dw":  # The others have runs that can be shortened as well.
        assert sum(each.numel() for each in module.parameters()) < loading.count_parameters(entry, CaseOptions())


def test_a_folder_loads_its_own_weights_unaltered(tmp_path):
    config = transformers.ViTConfig(image_size=16, patch_size=8, **TINY)
    saved = transformers.ViTForImageClassification(config)
    saved.save_pretrained(tmp_path)
    loading.check_name(f"hf:{tmp_path}")
    built = loading.load(f"hf:{tmp_path}", CaseOptions())
    assert built.weights == "pretrained"
    assert built.target.kwargs["pixel_values"].shape == (1, 3, 16, 16)
    assert all(torch.equal(value, saved.state_dict()[key]) for key, value in built.target.module.state_dict().items())


def test_a_saved_image_model_gets_the_size_that_its_processor_crops_to(tmp_path):
    transformers.Dinov2Model(transformers.Dinov2Config(image_size=64, patch_size=8, **TINY)).save_pretrained(tmp_path)
    crop = '{"do_center_crop": true, "crop_size": {"height": 16, "width": 24}}'
    (tmp_path / "preprocessor_config.json").write_text(crop)
    assert loading.load(f"hf:{tmp_path}", CaseOptions()).target.kwargs["pixel_values"].shape == (1, 3, 16, 24)


def test_real_weights_are_never_replaced_by_random_ones(tmp_path):
    with pytest.raises(UsageError, match="no real weights are known"):
        loading.load("hf:MegatronBertForCausalLM", CaseOptions(pretrained=True))
    transformers.BertModel(transformers.BertConfig(**TINY)).save_pretrained(tmp_path)
    transformers.BertConfig(**TINY | {"num_hidden_layers": 4}, architectures=["BertModel"]).save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="lacks weights"):
        loading.load(f"hf:{tmp_path}", CaseOptions())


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
