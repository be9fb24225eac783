"""Small seeded models, and the ONNX files that the model builder of onnxruntime-genai makes of them."""

import importlib.util
import runpy
import sys
from pathlib import Path
from unittest import mock

import tokenizers
import torch
import transformers

SIZES = {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 64}
SIZES |= {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "initializer_range": 0.15}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
_MIXED = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}
KINDS = {
    "llama": {},
    "mistral": {"sliding_window": 16},
    "gemma2": _MIXED,
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
}


def model(kind, seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **SIZES | KINDS.get(kind, {}) | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def build(model, folder, precision="fp32", *extra_options, provider="cpu"):
    """Returns the folder of the files. The builder asks for a tokenizer, which it only copies."""
    source, out = folder / "source", folder / "built"
    model.save_pretrained(source)
    words = tokenizers.models.WordLevel({f"t{number}": number for number in range(model.config.vocab_size)}, "t3")
    special = {"pad_token": "t0", "bos_token": "t1", "eos_token": "t2"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), **special)
    tokenizer.save_pretrained(source)
    script = Path(importlib.util.find_spec("onnxruntime_genai").origin).parent / "models" / "builder.py"
    flags = ["-i", source, "-o", out, "-p", precision, "-e", provider, "-c", folder / "cache"]
    flags += ["--extra_options", "hf_token=false", *extra_options]
    with mock.patch.multiple(sys, argv=[str(script), *map(str, flags)], path=[str(script.parent), *sys.path]):
        runpy.run_path(str(script), run_name="__main__")
    return out
