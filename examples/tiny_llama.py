"""Check generation with a key-value cache. The model is small and has random weights, so nothing is downloaded.

torchparity check examples/tiny_llama.py:build --generate --max-new-tokens 8 --backend torchscript-onnx
"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def build():
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=256,
    )
    return LlamaForCausalLM(config), (torch.randint(256, (1, 8)),)
