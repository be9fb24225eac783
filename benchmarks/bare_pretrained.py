"""The least that a check of MODEL could do: import, export, and call both sides at the shapes that CALLS.json lists.

It shares no code with torchparity, and checks nothing. ``bench_pretrained.py`` times it as the baseline.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import onnxruntime
import torch
import transformers
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

Shapes = dict[str, list[int]]


class Step(torch.nn.Module):
    """Of T5. The first step runs the encoder. A later one gets its output, and four tensors of cache for each layer."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, source: Tensor, mask: Tensor, token: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        own, cross = DynamicCache(), DynamicCache()
        for layer in range(len(past) // 4):
            own.update(past[4 * layer], past[4 * layer + 1], layer)
            cross.update(past[4 * layer + 2], past[4 * layer + 3], layer)
        given = {"encoder_outputs": (source,)} if past else {"input_ids": source}
        cache = EncoderDecoderCache(own, cross)
        output = self.model(**given, attention_mask=mask, decoder_input_ids=token, past_key_values=cache)
        layers = zip(own.layers, cross.layers, strict=True)
        present = [tensor for pair in layers for each in pair for tensor in (each.keys, each.values)]
        return output.logits, output.encoder_last_hidden_state, *present


def exported(module: torch.nn.Module, path: str, args: tuple[Tensor, ...] = (), **options: Any) -> Any:
    torch.onnx.export(module.eval(), args, path, verbose=False, **options)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, settings)
    names = [value.name for value in session.get_inputs()]
    return lambda *tensors: session.run(None, {name: each.numpy() for name, each in zip(names, tensors, strict=True)})


def encode(name: str, calls: list[Shapes], folder: str) -> None:
    model = transformers.AutoModel.from_pretrained(name)
    model.config.use_cache = False

    def inputs(shapes: Shapes) -> dict[str, Tensor]:
        return {key: torch.randn(s) if len(s) > 2 else torch.ones(s, dtype=torch.long) for key, s in shapes.items()}

    run = exported(model, f"{folder}/model.onnx", kwargs=inputs(calls[0]))
    for given in map(inputs, calls):
        model(**given)
        run(*given.values())


def generate(name: str, calls: list[Shapes], folder: str) -> None:
    step = Step(transformers.AutoModelForSeq2SeqLM.from_pretrained(name))
    free = torch.export.Dim.AUTO

    def prompt(rows: int, length: int) -> tuple[Tensor, ...]:
        return tuple(torch.ones(rows, each, dtype=torch.long) for each in (length, length, 1))

    def following(given: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return output[1], given[1], output[0].argmax(-1), *(tensor.contiguous() for tensor in output[2:])

    later = example = prompt(2, 7)
    for _ in range(3):
        later = following(later, step(*later))
    axes = ({0: free, 1: free}, {0: free, 1: free}, {0: free})
    run_first = exported(step, f"{folder}/first.onnx", example, dynamic_shapes=axes)
    of_cache = ({0: free, 2: free},) * len(later[3:])
    run_later = exported(step, f"{folder}/later.onnx", later, dynamic_shapes=(*axes, of_cache))
    for shapes in calls:
        is_first = "decoder_input_ids" in shapes
        given = prompt(*shapes["input_ids"]) if is_first else later
        (run_first if is_first else run_later)(*given)
        later = following(given, step(*given))


if __name__ == "__main__":
    name, calls = sys.argv[1], json.loads(Path(sys.argv[2]).read_text())
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        (generate if "decoder_input_ids" in calls[0] else encode)(name, calls, folder)
