"""Small seeded models, and the ONNX files that the model builder of onnxruntime-genai makes of them."""

import importlib.util
import runpy
import sys
from pathlib import Path
from unittest import mock

import tokenizers
import torch
import transformers

import onnx

SIZES = {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 64}
SIZES |= {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "initializer_range": 0.15}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
WINDOW = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
KINDS = {
    "llama": {},
    "gemma2": WINDOW | {"head_dim": 16},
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


def damaged(folder, fault):
    """A copy of the built file, beside it."""
    model, make = onnx.load(folder / "model.onnx"), onnx.helper.make_node
    nodes = list(model.graph.node)
    attention = next(node for node in nodes if node.op_type == "GroupQueryAttention")
    count = next(node for node in nodes if node.op_type == "ReduceSum" and node.input[0] == "attention_mask")
    place, counted = nodes.index(count), count.output[0]
    if fault == "the mask is ignored":
        count.input[0] = "ones"
        one = onnx.helper.make_tensor("one", onnx.TensorProto.INT64, [1], [1])
        ones = [make("Shape", ["attention_mask"], ["size"]), make("ConstantOfShape", ["size"], ["ones"], value=one)]
        nodes[place:place] = ones
    elif fault == "every row has the longest length":
        count.output[0] = "counts"
        longest = [make("ReduceMax", ["counts"], ["longest"]), make("Max", ["counts", "longest"], [counted])]
        nodes[place + 1 : place + 1] = longest
    elif fault == "a longer window":
        next(each for each in attention.attribute if each.name == "local_window_size").i += 1
    elif fault == "keys and values swapped":
        attention.output[1], attention.output[2] = attention.output[2], attention.output[1]
    elif fault == "the state is not updated":
        maker = next(node for node in nodes if "present.0.conv" in node.output)
        maker.output[list(maker.output).index("present.0.conv")] = "unused"
        nodes.append(make("Identity", ["past.0.conv"], ["present.0.conv"]))
    elif fault == "wrong scales":
        name = next(node.input[2] for node in nodes if node.op_type == "MatMulNBits" and "down_proj" in node.name)
        scales = next(tensor for tensor in model.graph.initializer if tensor.name == name)
        scales.CopyFrom(onnx.numpy_helper.from_array(3 * onnx.numpy_helper.to_array(scales), name))
    else:
        raise ValueError(fault)
    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    onnx.save(model, folder / f"{fault}.onnx")
    return folder / f"{fault}.onnx"
