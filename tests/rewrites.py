"""A tiny Llama, and what people do to one with peft, transformers and torchao."""

import torch
import transformers

DROPPED = "model.layers.1.self_attn.v_proj"
NORM = "model.layers.1.post_attention_layernorm"


def llama(attention="eager"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=2, max_position_embeddings=64, **sizes)
    config.use_cache = False
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def tokens(seed=0, rows=2):
    ids = torch.randint(3, 64, (rows, 7), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def build():
    return llama(), (), tokens()


def build_with_lora():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(llama(), config), (), tokens()


def merged(model):
    return model.merge_and_unload()


def one_adapter_dropped(model):
    model.base_model.model.get_submodule(DROPPED).scaling["default"] = 0
    return model.merge_and_unload()


def sdpa(model):
    model.set_attn_implementation("sdpa")
    return model


def int8(model):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model, Int8WeightOnlyConfig())
    return model


class Norm(torch.nn.Module):
    def __init__(self, old):
        super().__init__()
        self.gain, self.eps = old.weight, old.variance_epsilon

    def forward(self, x):
        return self.gain * x / (x.square().mean(-1, keepdim=True).sqrt() + self.eps)


def epsilon_outside(model):
    model.set_submodule(NORM, Norm(model.get_submodule(NORM)))
    return model
