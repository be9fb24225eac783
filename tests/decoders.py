"""Small generative models, and ONNX files of them in the hub's layout. Some are wrong on purpose."""

import torch
import transformers

import onnx
from onnx import helper
from torchparity.models.case_options import CaseOptions
from torchparity.models.transformers import generation

SIZES = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def mistral(seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MistralConfig(
        num_hidden_layers=2, sliding_window=60, max_position_embeddings=96, **sizes, **SIZES
    )
    return transformers.MistralForCausalLM(config).eval()


def t5(seed=0):
    torch.manual_seed(seed)
    sizes = {"d_model": 16, "d_ff": 24, "d_kv": 4, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, **SIZES)).eval()


class Call(torch.nn.Module):
    def __init__(self, model, function):
        super().__init__()
        self.model, self.function, self.training = model, function, False

    def forward(self, *tensors):
        return self.function(*tensors)


def _cache(tensors):
    cache = transformers.DynamicCache()
    for layer, pair in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        cache.update(*pair, layer)
    return cache


def _flat(cache):
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def _names(prefix, layers, part=""):
    return [f"{prefix}.{layer}.{part}{kind}" for layer in range(layers) for kind in ("key", "value")]


def _export(path, model, function, inputs, outputs):
    axes = {name: {0: "batch", (2 if "." in name else 1): f"length of {name}"} for name in [*inputs, *outputs]}
    with torch.no_grad():
        torch.onnx.export(
            Call(model, function), tuple(inputs.values()), str(path), dynamo=False,
            input_names=list(inputs), output_names=outputs, dynamic_axes=axes,
        )  # fmt: skip


def export_decoder(model, path, fault=None):
    """Every fault leaves the first step of a single short prompt right."""
    config = model.config

    def step(ids, mask, positions, *past):
        is_later = torch.ones_like(mask[:, :1]) * past[0].shape[2] > 0
        if fault == "positions start again":
            positions = positions - positions[:, :1]
        if fault == "cached padding is seen":
            mask = torch.where(is_later, torch.ones_like(mask), mask)
        if fault == "a later turn starts its positions again":
            positions = positions - positions[:, :1] * (is_later & (torch.ones_like(ids).sum(1, keepdim=True) > 1))
        if fault == "positions stop at 25":
            positions = positions.clamp(max=25)
        output = model(ids, attention_mask=mask, position_ids=positions, cache=(cache := _cache(past)), use_cache=True)
        present = _flat(cache)
        if fault == "a cache in float16":
            present = [tensor.half().float() for tensor in present]
        if fault == "keys and values swapped":
            present[-2:] = present[-1], present[-2]
        return output.logits, *present

    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    shape, layers = (2, heads, 5, config.hidden_size // config.num_attention_heads), config.num_hidden_layers
    inputs = {"input_ids": torch.full((2, 3), 7), "attention_mask": torch.ones(2, 8, dtype=torch.long)}
    inputs |= {"position_ids": torch.arange(5, 8).repeat(2, 1)} | {
        n: torch.randn(shape) for n in _names("past_key_values", layers)
    }
    window = getattr(config, "sliding_window", None)
    if fault == "no sliding window":
        config.sliding_window = None
    _export(path, model, step, inputs, ["logits", *_names("present", layers)])
    if window:
        config.sliding_window = window
    return path


def export_recurrent(model, path, fault=None):
    """A decoder for one token at a time, whose states are named as on the hub."""
    side = generation.build(model, "user", CaseOptions(generate=True, max_new_tokens=1)).generation
    side.inputs(dict)
    (graph,) = side.graphs()
    forms = {"keys": "past_key_values.{}.key", "values": "past_key_values.{}.value"}
    forms |= {"conv_states": "past_conv.{}", "recurrent_states": "past_ssm.{}"}
    names = [forms[kind].format(layer) for layer, kind, _ in graph.module.slots]
    outputs = [name.replace("past_key_values", "past").replace("past", "present") for name in names]

    def step(ids, mask, *past):
        output = graph.module(ids, mask, list(past))
        return output["logits"], output["present"][0] * (0 if fault else 1), *output["present"][1:]

    axes = {name: {0: "batch"} | ({2: "past"} if "key_values" in name else {}) for name in names}
    axes |= {"input_ids": {0: "batch"}, "attention_mask": {0: "batch", 1: "total"}}
    example = (graph.example["input_ids"], graph.example["attention_mask"], *graph.example["past"])
    with torch.no_grad():
        torch.onnx.export(
            Call(model, step), example, str(path), dynamo=False, dynamic_axes=axes,
            input_names=["input_ids", "attention_mask", *names], output_names=["logits", *outputs],
        )  # fmt: skip
    return path


def export_encoder_decoder(model, folder, *, merged=False, fault=None):
    layers, ids, mask = model.config.num_layers, torch.full((2, 6), 7), torch.ones(2, 6, dtype=torch.long)
    own, cross = (_names("present", layers, part) for part in ("decoder.", "encoder."))
    past = [name.replace("present", "past_key_values") for name in own + cross]

    def decode(ids, mask, hidden, *past):
        cache = transformers.EncoderDecoderCache(_cache(past[: 2 * layers]), _cache(past[2 * layers :]))
        mask = torch.ones_like(mask) + 0 * mask if past and fault else mask
        logits = model(
            attention_mask=mask, decoder_input_ids=ids, encoder_outputs=(hidden,), cache=cache, use_cache=True
        ).logits
        return logits, *_flat(cache.self_attention_cache), *([] if past else _flat(cache.cross_attention_cache))

    def encode(ids, mask):
        return model.get_encoder()(input_ids=ids, attention_mask=mask).last_hidden_state

    folder.mkdir(exist_ok=True)
    _export(
        folder / "encoder_model.onnx", model, encode, {"input_ids": ids, "attention_mask": mask}, ["last_hidden_state"]
    )
    inputs = {
        "input_ids": ids[:, :3],
        "encoder_attention_mask": mask,
        "encoder_hidden_states": encode(ids, mask).detach(),
    }
    _export(folder / "decoder_model.onnx", model, decode, inputs, ["logits", *own, *cross])
    inputs |= {"input_ids": ids[:, :1]} | {
        n: t.detach() for n, t in zip(past, decode(*inputs.values())[1:], strict=True)
    }
    _export(folder / "decoder_with_past_model.onnx", model, decode, inputs, ["logits", *own])
    if merged:
        _merge(folder, cross)
    return folder


def _merge(folder, cross):
    first, later = (onnx.load(folder / f"{name}.onnx") for name in ("decoder_model", "decoder_with_past_model"))
    empty = helper.make_tensor("empty", onnx.TensorProto.FLOAT, [0, 4, 1, 4], [])
    later.graph.node.extend(helper.make_node("Constant", [], [name], value=empty) for name in cross)
    later.graph.output.extend(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in cross)
    inputs = {value.name: value for model in (later, first) for value in model.graph.input}
    outputs = [helper.make_tensor_value_info(value.name, onnx.TensorProto.FLOAT, None) for value in first.graph.output]
    branches = {}
    for name, model in (("else_branch", first), ("then_branch", later)):
        branches[name] = onnx.compose.add_prefix_graph(model.graph, name, rename_inputs=False)
        del branches[name].input[:]
    choice = helper.make_node("If", ["use_cache_branch"], [value.name for value in outputs], **branches)
    flag = helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    graph = helper.make_graph([choice], "merged", [*inputs.values(), flag], outputs)
    merged = helper.make_model(graph, opset_imports=first.opset_import, ir_version=first.ir_version)
    onnx.save(merged, folder / "decoder_model_merged.onnx")
    for name in ("decoder_model", "decoder_with_past_model"):
        (folder / f"{name}.onnx").unlink()
