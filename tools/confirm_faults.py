"""Repeats the models of tests/faults/ on export, aot-inductor and openvino with upstream's own calls alone.

    python tools/confirm_faults.py [BACKEND...]

It imports nothing of torchparity, so it tells whether a row of tests/faults/expected.csv is upstream's doing.
It exits with 1 if a recorded status is not what it sees.
"""

import copy
import csv
import runpy
import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from packaging.requirements import Requirement

FAULTS = Path(__file__).parents[1] / "tests" / "faults"
BACKENDS = ("export", "aot-inductor", "openvino")
Tensors = tuple[torch.Tensor, ...]


def convert(backend: str, model: torch.nn.Module, example: Tensors, path: str) -> Callable[..., Any]:
    program = torch.export.export(model, example)
    if backend == "export":
        torch.export.save(program, path)
        return torch.export.load(path).module()
    if backend == "aot-inductor":
        return torch._inductor.aoti_load_package(torch._inductor.aoti_compile_and_package(program, package_path=path))
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    properties = {"EXECUTION_MODE_HINT": "ACCURACY", "INFERENCE_PRECISION_HINT": "f32"}
    compiled = openvino.Core().compile_model(openvino.convert_model(program), "CPU", properties)
    taken = [program.graph_signature.user_inputs.index(port.any_name) for port in compiled.inputs]
    return lambda *inputs: [torch.tensor(y) for y in compiled([inputs[index].numpy() for index in taken]).to_tuple()]


def observe(call: Callable[..., Any], inputs: Tensors, with_arguments: bool) -> list[torch.Tensor]:
    copies = [tensor.detach().clone() for tensor in inputs]
    outputs = call(*copies)
    return [*(outputs if isinstance(outputs, tuple | list) else [outputs]), *(copies if with_arguments else [])]


def difference(call: Callable[..., Any], model: torch.nn.Module, inputs: Tensors, with_arguments: bool) -> str:
    """Floats may be off by 0.01% of their largest value, and by ten times eager's own distance from float64."""
    wide = tuple(x.double() if x.is_floating_point() else x for x in inputs)
    exact = observe(copy.deepcopy(model).double(), wide, with_arguments)
    for got, eager, best in zip(*(observe(side, inputs, with_arguments) for side in (call, model)), exact, strict=True):
        allowed = 1e-4 * eager.abs() + 10 * (eager - best).abs() if eager.is_floating_point() else torch.zeros(1)
        try:
            torch.testing.assert_close(got, eager, rtol=0, atol=float(allowed.nan_to_num(0, 0).max()), equal_nan=True)
        except AssertionError as error:
            return " ".join(str(error).split())[:110]
    return ""


def rearranged(example: Tensors) -> Iterator[Tensors]:
    for index, x in enumerate(example):
        rolled = (x.roll(shift, -1) for shift in range(1, min(x.shape[-1], 4)))
        for other in (x.flip(-1), *rolled, *([x * 0] if x.is_floating_point() else [])):
            yield (*example[:index], other, *example[index + 1 :])


def confirm(file: str, backend: str) -> tuple[str, str]:
    """The status, and what was seen. The example is also tried with an argument reversed, rotated or zero."""
    model, example = runpy.run_path(str(FAULTS / file))["build"]()
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        try:
            call = convert(backend, model, tuple(x.detach().clone() for x in example), f"{folder}/model.pt2")
            for inputs in (example, *rearranged(example)):
                if seen := difference(call, model, inputs, with_arguments=backend != "openvino"):
                    return "fail_accuracy", seen
        except Exception as error:
            return "fail_to_run", f"{type(error).__name__}: {' '.join(str(error).split())}"[:110]
    return "pass", ""


def holds_here(versions: str) -> bool:
    """Whether a row's limit, such as ``torch<2.15``, includes the installed release."""
    limit = Requirement(versions or "torch")
    return limit.specifier.contains(version(limit.name), prereleases=True)


def main() -> int:
    rows = csv.DictReader((FAULTS / "expected.csv").read_text(encoding="utf-8").splitlines())
    recorded = {
        (row["file"], row["backend"]): row["status"] for row in rows if not row["flag"] and holds_here(row["versions"])
    }
    output, differences = csv.writer(sys.stdout, lineterminator="\n"), 0
    for backend in sys.argv[1:] or BACKENDS:
        for file in sorted(path.name for path in FAULTS.glob("*.py")):
            status, seen = confirm(file, backend)
            output.writerow([file, backend, "", status, seen])
            differences += recorded.get((file, backend)) != status
    print(f"{differences} statuses differ from those recorded.", file=sys.stderr)
    return int(differences > 0)


if __name__ == "__main__":
    sys.exit(main())
