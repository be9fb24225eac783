"""Real quantised models: sound files must pass, files with one wrong scale must not, and ``explain`` must name it.

    python benchmarks/check_quantised.py FOLDER [minilm] [sst2] [resnet18] [distilgpt2]

It downloads the models, and keeps the files and results in FOLDER.
"""

import json
import logging
import random
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime import quantization

import onnx
from sentences import sentences
from torchparity.hardware.processor import cpu_features
from torchparity.results import store

sys.path.append(str(Path(__file__).parents[1] / "tests"))
_FACTORS = (3, 4, 1 / 3, 3, 6)
# Without VNNI, int8 weights saturate, and no such file is sound.
_WEIGHTS = quantization.QuantType["QInt8" if any("vnni" in feature for feature in cpu_features()) else "QUInt8"]
held: list[bool] = []


def expect(what: str, holds: bool) -> None:
    print(f"{what}: {'ok' if holds else 'MISSED'}", flush=True)
    held.append(holds)


def run(command: str, files: list[Path], flags: list[str]) -> Path:
    out = files[0].parent / f"{command}-{files[0].stem}"
    given = [word for file in files for word in ("--onnx", str(file))]
    arguments = [sys.executable, "-m", "torchparity", command, *flags, *given, "--out", str(out)]
    arguments += ["--threads", "1"]
    out.with_suffix(".log").write_bytes(subprocess.run(arguments, capture_output=True, check=False).stdout)
    return out


def damaged(sound: Path, count: int) -> dict[Path, str]:
    """Copies in which the scale of one layer's weight is wrong, each with the name of that layer's node."""
    graph, found = onnx.load(sound).graph, {}
    scales = {tensor.name for tensor in graph.initializer if "scale" in tensor.name}
    kinds = ("MatMulInteger", "MatMulNBits", "Conv")
    layers = [(node.name, scale) for node in graph.node if node.op_type in kinds and (scale := _scale_of(node, scales))]
    for number, (node, scale) in enumerate(random.Random(0).sample(layers, count)):
        model = onnx.load(sound)
        tensor = next(each for each in model.graph.initializer if each.name == scale)
        values = onnx.numpy_helper.to_array(tensor) * np.float32(_FACTORS[number % len(_FACTORS)])
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, scale))
        onnx.save(model, path := sound.with_name(f"damaged{number}.onnx"))
        found[path] = node
    return found


def _scale_of(node: Any, scales: set[str]) -> str | None:
    weight = node.input[1].removesuffix("_quantized").removesuffix("_DequantizeLinear_Output")
    return next((name for name in (f"{weight}_scale", *node.input[2:3]) if name in scales), None)


def judge(flags: list[str], sound: list[Path], count: int, others: tuple[Path, ...] = ()) -> None:
    broken = damaged(sound[0], count)
    files = [*sound, *broken, *others]
    results = {result.backend.partition("=")[2]: result for result in store.load(run("check", files, flags)).results}
    for file in files:
        result = results[str(file)]
        metrics = result.accuracy.quality.metrics if result.accuracy and result.accuracy.quality else []
        figures = (
            "{} {:.4g} ({:.4g} to {:.4g})".format(metrics[0].name, metrics[0].value, *metrics[0].interval)
            if metrics
            else result.detail
        )
        line = f"{file.name} {broken.get(file, '')}: {result.status}, {figures}"
        print(line) if file in others else expect(line, (result.status == "pass") == (file in sound))
    right = 0
    for file, node in broken.items():
        found = json.loads((run("explain", [file], flags) / "explain.json").read_bytes())
        top: dict[str, Any] = next(iter(found["layers"]), {})
        right += any(node.startswith(name) for name in top.get("nodes", ()))
        print(f"{node}: explain names {found['module']}, {top.get('error', 0):.2g}, suspect: {top.get('is_suspect')}")
        file.unlink()
    expect(f"explain names {right} of {count}", right >= 0.9 * count)


class _FirstOutput(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.training = model, False

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> Any:
        return self.model(input_ids=ids, attention_mask=mask)[0]


def _text_model(folder: Path, model: Any, output: str, count: int) -> list[str]:
    names, ids = ["input_ids", "attention_mask"], torch.full((2, 9), 1000)
    axes = {name: {0: "batch", 1: "sequence"} for name in names}
    example, path = (ids, torch.ones_like(ids).tril(7)), str(folder / "float.onnx")
    torch.onnx.export(
        _FirstOutput(model), example, path, dynamo=False, input_names=names, output_names=[output], dynamic_axes=axes
    )
    (folder / "data.txt").write_text("\n".join(sentences(count)), encoding="utf-8")
    quantization.quantize_dynamic(path, folder / "per_channel.onnx", per_channel=True, weight_type=_WEIGHTS)
    return [f"hf:{model.name_or_path}", "--data", str(folder / "data.txt")]


def minilm(folder: Path) -> None:
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    flags = [*_text_model(folder, model, "last_hidden_state", 64), "--require", "cosine>=0.98"]
    published = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))
    quantization.quantize_dynamic(folder / "float.onnx", per_tensor := folder / "per_tensor.onnx")
    judge(flags, [folder / "per_channel.onnx", published], 10, (per_tensor,))
    stricter = [*flags[:-1], "cosine>=0.99", "--float-onnx", str(folder / "float.onnx")]
    workaround = json.loads((run("explain", [per_tensor], stricter) / "explain.json").read_bytes())["workaround"]
    is_small = bool(workaround) and workaround["cost"]["file_bytes"][1] < 40e6
    expect(f"the per-tensor file meets cosine>=0.99 in under 40 MB: {workaround and workaround['summary']}", is_small)


def sst2(folder: Path) -> None:
    """Its softmax is saturated on such sentences, so that KL hardly moves. The logits' SNR does."""
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    flags = _text_model(folder, transformers.AutoModelForSequenceClassification.from_pretrained(name), "logits", 192)
    judge([*flags, "--require", "snr>=41"], [folder / "per_channel.onnx"], 10)


def resnet18(folder: Path) -> None:
    """The images are seeded crops of the two photographs that come with scikit-learn."""
    import timm
    from PIL import Image
    from sklearn.datasets import load_sample_images

    model, draw = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), random.Random(0)
    transform, photos, tensors = (
        timm.data.create_transform(**timm.data.resolve_model_data_config(model)),
        load_sample_images().images,
        [],
    )
    (folder / "images").mkdir(exist_ok=True)
    for number in range(64):
        top, left, side = draw.randrange(120), draw.randrange(330), draw.randrange(180, 300)
        image = Image.fromarray(photos[number % 2][top : top + side, left : left + side])
        image.save(folder / "images" / f"{number}.png")
        tensors.append(transform(image)[None])
    feeds = iter([{"x": tensor.numpy()} for tensor in tensors[:32]])
    reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda self: next(feeds, None)})()
    torch.onnx.export(
        model, (tensors[0],), folder / "float.onnx", dynamo=False, input_names=["x"], dynamic_axes={"x": {0: "batch"}}
    )
    kinds = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8, "weight_type": _WEIGHTS}
    quantization.quantize_static(folder / "float.onnx", folder / "static.onnx", reader, **kinds)
    flags = ["timm:resnet18.a1_in1k", "--pretrained", "--data", str(folder / "images"), "--require", "kl<=0.2"]
    judge(flags, [folder / "static.onnx"], 3)


def distilgpt2(folder: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    import decoders

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    graph = onnx.load(decoders.export_decoder(model, folder / "float.onnx"))
    # GPT-2's layers export as Gemm, which this quantiser leaves alone. Its head stays in float, as is usual.
    nodes = []
    for node in graph.graph.node:
        if node.op_type == "Gemm":
            product = onnx.helper.make_node("MatMul", node.input[:2], [f"{node.name}_product"], node.name)
            nodes += [product, onnx.helper.make_node("Add", [product.output[0], node.input[2]], node.output)]
        else:
            nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
    del graph.graph.node[:]
    graph.graph.node.extend(nodes)
    head = [node.name for node in nodes if "lm_head" in node.name]
    (quantiser := MatMulNBitsQuantizer(graph, block_size=32, nodes_to_exclude=head)).process()
    onnx.save(quantiser.model.model, folder / "q4.onnx")
    flags = ["hf:distilbert/distilgpt2", "--generate", "--max-new-tokens", "8", "--require", "kl<=0.25"]
    judge(flags, [folder / "q4.onnx"], 2)


def main() -> int:
    logging.disable(logging.WARNING)
    models: dict[str, Callable[[Path], None]] = {each.__name__: each for each in (minilm, sst2, resnet18, distilgpt2)}
    for name in sys.argv[2:] or models:
        print(f"\n{name}, with {_WEIGHTS} for 8-bit weights", flush=True)
        (folder := Path(sys.argv[1], name)).mkdir(parents=True, exist_ok=True)
        models[name](folder)
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
