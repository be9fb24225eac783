"""The statistical verdict on 1,000 sentences against the bare calls, and its memory on 10,000.

It needs an idle machine.
"""

import sys
import tempfile
import time
from pathlib import Path

import onnxruntime
import torch
import transformers
from huggingface_hub import hf_hub_download

from sentences import sentences
from watch import target, watch

MODEL, ROWS = "sentence-transformers/all-MiniLM-L6-v2", 16


def bare(file: str, texts: list[str]) -> float:
    """The seconds of tokenizing, eager and ONNX Runtime, in the batches that torchparity makes."""
    tokenizer, model = (kind.from_pretrained(MODEL) for kind in (transformers.AutoTokenizer, transformers.AutoModel))
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session, start = onnxruntime.InferenceSession(file, options), time.perf_counter()
    for first in range(0, len(texts), ROWS):
        batch = tokenizer(texts[first : first + ROWS], padding=True, return_tensors="pt", return_token_type_ids=True)
        with torch.no_grad():
            model(**batch)
        session.run(None, {name: tensor.numpy() for name, tensor in batch.items()})
    return time.perf_counter() - start


def main() -> int:
    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    with tempfile.TemporaryDirectory() as folder:

        def command(count: int) -> list[str]:
            (data := Path(folder, f"{count}.txt")).write_text("\n".join(sentences(count)), encoding="utf-8")
            flags = ["--onnx", file, "--data", str(data), "--require", "cosine>=0.5", "--out", f"{folder}/out"]
            return [sys.executable, "-m", "torchparity", "check", f"hf:{MODEL}", *flags]

        peaks = [watch(command(count), memory=True).peak_bytes for count in (1000, 10_000)]
        start_up, whole = (watch(command(count)).seconds for count in (ROWS, 1000))
    calls = bare(file, sentences(1000))
    print(f"start-up {start_up:.1f} s, 1,000 sentences {whole:.1f} s, the bare calls {calls:.1f} s")
    held = [
        target("time after start-up, against the bare calls", (whole - start_up) / calls, 1.3, "x"),
        target("memory for ten times the sentences", peaks[1] / peaks[0], 1.05, "x"),
    ]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
