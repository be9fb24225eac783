"""``check`` of pretrained models against a bare export with as many calls, on one thread. Needs an idle machine."""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from torchparity.backends import registry
from torchparity.backends.onnx.runtime import Session
from torchparity.check.pipeline import run_check
from torchparity.check.workspace import Workspace
from torchparity.models import loading
from torchparity.models.case_options import CaseOptions
from torchparity.results import store
from torchparity.results.record import Accuracy
from watch import compile_torchparity, target, watch

T5 = "google-t5/t5-small"
MODELS = ("sentence-transformers/all-MiniLM-L6-v2", "facebook/dinov2-small", T5)
BACKEND = "dynamo-onnx"


def count_calls(model: str, folder: Path) -> tuple[list[dict[str, list[int]]], Accuracy | None]:
    """The shapes of the inputs in each call that a check makes of ONNX Runtime. This also fills the disk cache."""
    calls, run = [], Session.run

    def counted(session: Session, feeds: Any, *others: Any) -> Any:
        calls.append({name: list(tensor.shape) for name, tensor in feeds.items()})
        return run(session, feeds, *others)

    options = CaseOptions(generate=model == T5, pretrained=True)
    built = loading.load(f"hf:{model}", options)
    with mock.patch.object(Session, "run", counted):
        outcome = run_check(built, registry.create(BACKEND), options, Workspace(folder))
    return calls, outcome.accuracy


def measure(model: str, folder: Path) -> bool:
    calls, counted = count_calls(model, folder / "count")
    (folder / "calls.json").write_text(json.dumps(calls))
    named = [f"hf:{model}", *["--generate"] * (model == T5)]
    flags = ["--backend", BACKEND, "--threads", "1", "--out", str(folder / "out")]
    ours = watch([sys.executable, "-m", "torchparity", "check", *named, *flags])
    timed = store.load(folder / "out").results[0].accuracy
    if not (counted and timed and (counted.inputs, counted.searched) == (timed.inputs, timed.searched)):
        raise SystemExit(f"{model}: the check that was counted had other inputs than the one that was timed")
    bare = watch([sys.executable, str(Path(__file__).with_name("bare_pretrained.py")), model, f"{folder}/calls.json"])
    print(f"{model}, {len(calls)} calls: check {ours.seconds:.1f} s, bare script {bare.seconds:.1f} s")
    print(f"processor time: {ours.cpu_seconds:.1f} s and {bare.cpu_seconds:.1f} s")
    by_clock = target("time against the bare script", ours.seconds / bare.seconds, 1.5, "x")
    return target("processor time against the bare script", ours.cpu_seconds / bare.cpu_seconds, 1.5, "x") and by_clock


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=MODELS)
    torch.set_num_threads(1)
    compile_torchparity()
    held = []
    for model in parser.parse_args().model or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            held.append(measure(model, Path(folder)))
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
