"""Repeats each distinct failure of a run on the ONNX exporters with the plain upstream calls.

    python tools/audit_failures.py FOLDER [STATUS]

torchparity only builds the model or the operator's samples here. Exporting, running and comparing are done as a user
would, so a failure that does not show again may be torchparity's own. STATUS is fail_to_run unless given.
"""

import functools
import importlib
import io
import logging
import multiprocessing
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch.utils._pytree import tree_leaves

from torchparity.models.case_options import CaseOptions
from torchparity.models.inputs import Inputs
from torchparity.models.suites import operator_samples
from torchparity.models.suites import registry as suites
from torchparity.results import store
from torchparity.results.record import Result


class _Call(torch.nn.Module):
    def __init__(self, function: Callable[..., Any], inputs: Inputs) -> None:
        super().__init__()
        self.function, self.training, self.inputs = function, False, lambda: inputs

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        given = self.inputs().with_leaves(dict(zip(self.inputs().tensors(), tensors, strict=True)))
        return [leaf for leaf in tree_leaves(self.function(*given.args, **given.kwargs)) if torch.is_tensor(leaf)]


def _calls(result: Result) -> Iterator[_Call]:
    if result.suite != "operators":
        target = suites.get(result.suite).load(result.model, CaseOptions.of(result)).target
        yield _Call(target.module.eval(), Inputs.of(target.module, target.args, target.kwargs))
        return
    samples = operator_samples.samples(result.model, getattr(torch, result.dtype), "cpu")
    for sample in sorted(samples, key=lambda sample: str(sample)[:20] not in result.detail):
        yield from (
            _Call(operator_samples.database()[result.model].op, each) for each in (sample.inputs, sample.second)
        )


def _status(call: _Call, dynamo: bool, providers: list[str] | None) -> str:
    example, file = tuple(call.inputs().clone().tensors().values()), io.BytesIO()
    names = [f"x{number}" for number in range(len(example))]
    destination: Any = None if dynamo else file
    try:
        if program := torch.onnx.export(call, example, destination, dynamo=dynamo, input_names=names):
            file.write(program.model_proto.SerializeToString())
        session, feeds = (
            onnxruntime.InferenceSession(file.getvalue(), providers=providers),
            call.inputs().tensors().values(),
        )
        used = {value.name for value in session.get_inputs()}
        arrays = session.run(None, {n: t.contiguous().numpy() for n, t in zip(names, feeds, strict=True) if n in used})
    except Exception:
        return "fail_to_run"
    eager = [
        torch.view_as_real(y.resolve_conj()) if y.is_complex() else y
        for y in call(*call.inputs().clone().tensors().values())
    ]
    try:
        torch.testing.assert_close([torch.tensor(array) for array in arrays], eager, equal_nan=True)
    except (AssertionError, ValueError):
        return "fail_accuracy"
    return "pass"


@functools.cache
def _providers(name: str) -> list[str]:
    """Only plugins are looked for."""
    plugin = importlib.import_module(f"onnxruntime_ep_{name}")
    onnxruntime.register_execution_provider_library(name, plugin.get_library_path())
    return [plugin.get_ep_name()]


def shows_again(result: Result) -> bool:
    providers = _providers(str(result.variant["provider"])) if "provider" in result.variant else None
    with torch.no_grad(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        return any(
            _status(call, result.backend == "dynamo-onnx", providers) == result.status for call in _calls(result)
        )


def main() -> int:
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    onnxruntime.set_default_logger_severity(4)
    torch.set_num_threads(1)
    sys.stdout = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # The TorchScript exporter prints each graph that it fails on.
    status, distinct = [*sys.argv[2:], "fail_to_run"][0], dict[tuple[str, str], Result]()
    for result in (each for each in store.load(Path(sys.argv[1])).results if each.status == status and each.cause):
        assert result.cause
        distinct.setdefault(
            (result.backend, result.cause.errors[0] if status == "fail_to_run" else result.case_id), result
        )
    operator_samples.database()
    torch.onnx.export(torch.nn.ReLU().eval(), (torch.ones(2),), dynamo=True, verbose=False)  # for its imports
    pool, doubtful = None, 0
    for result in distinct.values():
        pool = pool or ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        try:
            if not pool.submit(shows_again, result).result():
                doubtful += 1
                print(f"does not show: {result.case_id}: {result.detail[:200]}", flush=True)
        except BrokenProcessPool:
            pool = None
            print(f"crashes: {result.case_id}", flush=True)
    print(f"{len(distinct) - doubtful} of {len(distinct)} distinct failures show again without torchparity")
    return int(doubtful > 0)


if __name__ == "__main__":
    sys.exit(main())
