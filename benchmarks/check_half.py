"""Plain float16 conversions, in emulation and on WebGPU: sound ones must pass, and overflowing ones must fail.

    python benchmarks/check_half.py FOLDER [--provider webgpu] [MODEL ...]

It downloads the models, and keeps the files and results in FOLDER. ``--provider`` checks each file there too.
With ``--operators RUN RUN`` it compares the statuses of two runs of the operator suite instead.
"""

import argparse
import functools
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import torch

from torchparity.results import store
from torchparity.results.record import Result

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import decoders
import halves

PRETRAINED = {
    "minilm": ("hf:sentence-transformers/all-MiniLM-L6-v2", "pass"),
    "resnet18": ("timm:resnet18.a1_in1k", "pass"),
    "distilgpt2": ("hf:distilbert/distilgpt2", "pass"),
    "t5-small": ("hf:google-t5/t5-small", ""),  # What these two get is reported, and not judged.
    "flan-t5-small": ("hf:google/flan-t5-small", ""),
}
PLANTED = {f"{name}, {state}": (name, state) for name in halves.LAYERS for state in ("sound", "spoilt")}


def planted(key: str) -> tuple[torch.nn.Module, tuple[torch.Tensor]]:
    name, state = PLANTED[key]
    return halves.net(name, is_sound=state == "sound"), (halves.example(),)


for _number, _key in enumerate(PLANTED):  # A TARGET is a function without arguments.
    globals()[f"planted_{_number}"] = functools.partial(planted, _key)


def write(name: str, folder: Path) -> None:
    """The float32 files of a model."""
    import timm
    import transformers
    from huggingface_hub import hf_hub_download

    path = folder / "model.onnx"
    if name in PLANTED:
        torch.onnx.export(*planted(name), path, dynamo=False)
    elif name == "minilm":
        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
    elif name == "resnet18":
        model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
        torch.onnx.export(model, (torch.randn(1, 3, 224, 224),), path, dynamo=False)
    elif name == "distilgpt2":
        decoders.export_decoder(transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED[name][0][3:]).eval(), path)
    else:
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(PRETRAINED[name][0][3:]).eval()
        decoders.export_encoder_decoder(model, folder)


def check(name: str, folder: Path, provider: str | None) -> Result:
    if not folder.exists():
        folder.mkdir(parents=True)
        write(name, folder)
        for file in folder.glob("*.onnx"):
            halves.converted(file, keep_io_types=name in ("minilm", "resnet18"))
    generates = name in PRETRAINED and name not in ("minilm", "resnet18")
    target = PRETRAINED[name][0] if name in PRETRAINED else f"{__file__}:planted_{list(PLANTED).index(name)}"
    flags = ["--generate", "--max-new-tokens", "8"] if generates else ["--pretrained"] if name == "resnet18" else []
    flags += ["--onnx", str(folder if generates else folder / "model.onnx")]
    flags += ["--provider", provider] if provider else []
    out = folder / (provider or "emulated")
    subprocess.run([sys.executable, "-m", "torchparity", "check", target, *flags, "--out", out], capture_output=True)
    return store.load(out).results[0]


def compare_operators(runs: list[Path]) -> None:
    first, second = ({r.model: r for r in store.load(run).results if r.dtype == "float16"} for run in runs)
    pairs = Counter((first[name].status.value, second[name].status.value) for name in first.keys() & second.keys())
    print(*(f"{count} are {one} and {other}" for (one, other), count in pairs.most_common()), sep="\n")
    for name in sorted(first.keys() & second.keys()):
        if first[name].status != second[name].status:
            print(name, *(f"  {each[name].status}: {each[name].detail[:300]}" for each in (first, second)), sep="\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("models", nargs="*", metavar="MODEL")
    parser.add_argument("--provider")
    parser.add_argument("--operators", type=Path, nargs=2, metavar="RUN")
    arguments = parser.parse_intermixed_args()
    if arguments.operators:
        compare_operators(arguments.operators)
        return 0
    missed = 0
    for name in arguments.models or [*PLANTED, *PRETRAINED]:
        wanted = PRETRAINED[name][1] if name in PRETRAINED else "pass" if name.endswith("sound") else "fail_accuracy"
        for provider in dict.fromkeys([None, arguments.provider]):
            result = check(name, arguments.folder / name, provider)
            headroom = result.accuracy and result.accuracy.headroom
            remark = result.detail[:400] or (f"headroom {headroom:.3g}" if headroom else "")
            print(f"{name}, {provider or 'emulated'}: {result.status} in {result.seconds:.0f} s. {remark}", flush=True)
            missed += wanted not in ("", result.status)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
