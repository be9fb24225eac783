"""Small transformers and timm models, exported once and run at several sizes."""

import pytest

from torchparity.backends.registry import EXPORTERS
from torchparity.models import loading
from torchparity.models.case_options import CaseOptions
from torchparity.models.suites.catalogue import Entry

pytestmark = pytest.mark.parametrize("backend", EXPORTERS)

SMALL = {"vocab_size": 99, "hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1}
TRANSFORMERS = {
    "BertForMaskedLM": SMALL | {"intermediate_size": 37},
    "GPT2LMHeadModel": SMALL,
    "LlamaForCausalLM": SMALL | {"intermediate_size": 37, "num_key_value_heads": 2},
    "T5ForConditionalGeneration": {
        "vocab_size": 99,
        "d_model": 32,
        "d_ff": 37,
        "d_kv": 8,
        "num_layers": 1,
        "attn_implementation": "eager",
    },
}


@pytest.mark.parametrize("architecture", TRANSFORMERS)
def test_transformer(parity, architecture, backend):
    entry = Entry(library="hf", architecture=architecture, config=TRANSFORMERS[architecture], seq_len=16)
    target = loading.builder("hf").build(entry, CaseOptions(batch_size=2, shapes="dynamic")).target
    outcome = parity(target, backend=backend, shapes="dynamic_batch")
    sizes = outcome.accuracy.dynamic_axes
    assert {1, 2, 5} < set(sizes["batch"]) and min(sizes["sequence"]) == 8 and max(sizes["sequence"]) >= 512


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_vit"])
def test_timm_model(parity, name, backend):
    parity(loading.load(f"timm:{name}", CaseOptions(batch_size=2)).target, backend=backend, shapes="dynamic_batch")
