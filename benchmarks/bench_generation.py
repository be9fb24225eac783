"""distilgpt2 under ``--generate``: its time and memory on each exporter, and how they grow. Needs an idle machine."""

import sys
import tempfile
import time

import torch
import transformers

from watch import target, watch

MODEL, TOKENS = "distilbert/distilgpt2", 32


def own_work(model: transformers.PreTrainedModel, count: int) -> float:
    """The seconds of the library's own greedy generation."""
    start = time.perf_counter()
    model.generate(torch.arange(100, 112)[None], min_new_tokens=count, max_new_tokens=count, pad_token_id=0)
    return time.perf_counter() - start


def main() -> int:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    weights, held, seconds = sum(parameter.nbytes for parameter in model.parameters()), [], {}
    growth = min(own_work(model, 10 * TOKENS) for _ in range(2)) / min(own_work(model, TOKENS) for _ in range(2))
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "torchparity", "check", "--out", out]
        tiny = [*command, "--suite", "generation", "--model", "gpt2", "--max-new-tokens", "2"]
        generate = [*command, f"hf:{MODEL}", "--generate"]
        for backend in ("dynamo-onnx", "torchscript-onnx"):
            # A worker with a model of 40,000 parameters stands for an idle one. Watching memory only adds time.
            idle, usage = (watch([*each, "--backend", backend], memory=True) for each in (tiny, generate))
            seconds[backend] = usage.seconds
            held.append(target(f"{backend}, {TOKENS} tokens", usage.seconds, 90, " s"))
            held.append(
                target(f"{backend}, memory over weights", (usage.peak_bytes - idle.peak_bytes) / weights, 6, "x")
            )
        longer = watch([*generate, "--backend", backend, "--max-new-tokens", str(10 * TOKENS)]).seconds
    held.append(
        target("ten times the tokens, against the model's own growth", longer / seconds[backend], round(growth, 1), "x")
    )
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
