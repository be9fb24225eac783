"""``explain`` against one ``check``, on resnet50 with one wrong layer. Needs an idle machine."""

import json
import sys
import tempfile
from pathlib import Path

from watch import target, watch

MODEL = f"{Path(__file__).with_name('bench_explain_models.py')}:resnet50"
PLANTED = "layer3.2.conv2.1"


def main() -> int:
    seconds = {}
    with tempfile.TemporaryDirectory() as out:
        for name in ("check", "explain"):
            command = [sys.executable, "-m", "torchparity", name, MODEL, "--backend", "dynamo-onnx", "--out", out]
            seconds[name] = watch(command, exit_codes=(1,)).seconds
            result = json.loads(Path(out, "results.jsonl").read_text())
            print(f"{name}: {seconds[name]:.1f} s; its worker used {result['cpu_seconds']:.1f} s of processor time")
        found = json.loads(Path(out, "explain.json").read_text())
    print(f"planted {PLANTED}, found {found['module']}; reproducer: {'yes' if found['reproducer'] else 'NO'}")
    print(f"workaround: {found['workaround']['summary'] if found['workaround'] else 'NONE'}")
    fast = target("explain against check", seconds["explain"] / seconds["check"], 5, "x")
    return 0 if fast and found["module"] == PLANTED and found["reproducer"] and found["workaround"] else 1


if __name__ == "__main__":
    sys.exit(main())
