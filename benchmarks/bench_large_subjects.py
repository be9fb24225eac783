"""The models of ``bench_large.py``: seeded Llamas. Those of 1B and 3B parameters have the sizes of Llama 3.2."""

from typing import Any

import torch
import transformers

from torchparity import Request

_TOKENS = 8


def _llama(dtype: torch.dtype, width: int, inner: int, layers: int, heads: int, vocabulary: int) -> tuple[Any, ...]:
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
        vocab_size=vocabulary,
        tie_word_embeddings=True,
        use_cache=False,
    )
    auto: Any = transformers.AutoModelForCausalLM
    # A shared table is still allocated twice at first, which for the smaller models would be their peak.
    with torch.device("meta"):
        model = auto.from_config(config, dtype=dtype)
    for parameter in model.parameters():
        values = torch.empty(parameter.shape, dtype=dtype).normal_(float(parameter.dim() == 1), 0.02)
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(values))
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    return model, (torch.randint(vocabulary, (1, _TOKENS)),)


def tiny() -> tuple[Any, ...]:
    return _llama(torch.float32, 64, 64, 1, 8, 100)


def small_float32() -> tuple[Any, ...]:
    return _llama(torch.float32, 1024, 4096, 4, 16, 32_000)


def small_bfloat16() -> tuple[Any, ...]:
    return _llama(torch.bfloat16, 1024, 4096, 4, 16, 32_000)


def llama_1b() -> tuple[Any, ...]:
    return _llama(torch.float32, 2048, 8192, 16, 32, 128_256)


def llama_3b() -> tuple[Any, ...]:
    return _llama(torch.bfloat16, 3072, 8192, 28, 24, 128_256)


class AddsNothing:
    def prepare(self, request: Request) -> torch.nn.Module:
        return request.module
