import os
import subprocess
import sys

import pytest
import torch

from torchparity.backends import registry
from torchparity.backends.protocol import Request
from torchparity.results.record import Stage

VARIABLES = ("ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY")


def run(source, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in VARIABLES} | variables
    return subprocess.check_output([sys.executable, "-c", source], env=environment, text=True).split()


@pytest.mark.parametrize(("given", "expected"), [({}, ["1", "1"]), ({VARIABLES[0]: "0"}, ["0", "1"])])
def test_telemetry_is_off_before_any_runtime_starts_unless_the_user_has_chosen(given, expected):
    source = f"import os, sys, torchparity; print('onnxruntime' in sys.modules, *map(os.environ.get, {VARIABLES}))"
    assert run(source, **given) == ["False", *expected]


def test_a_reproducer_turns_it_off_before_the_import(tmp_path):
    x, place = torch.ones(2), {"device": torch.device("cpu"), "folder": tmp_path, "threads": 1}
    request = Request(
        module=torch.nn.ReLU(), args=(x,), kwargs={}, dynamic_axes={}, training=False, _example_output=x, **place
    )
    *before, last = registry.create("torchscript-onnx").scripts(request, Stage.EXPORT)[0].imports
    assert last == "import onnxruntime"
    assert run("\n".join([*before, f"print(os.environ[{VARIABLES[0]!r}])"])) == ["1"]
