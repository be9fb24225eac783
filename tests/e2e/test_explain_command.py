"""``torchparity explain`` as a user runs it."""

import json
import shlex

import pytest

WITHOUT_TORCHPARITY = (
    "import runpy, sys; sys.modules['torchparity'] = None; runpy.run_path(sys.argv[1], None, '__main__')"
)
CONFIG = """
[tool.torchparity.targets.divider]
target = "{target}"
backends = ["torchscript-onnx"]
modes = ["training", "inference"]
"""


@pytest.mark.nightly
def test_the_command_that_check_prints_survives_a_crash_and_writes_a_script_that_crashes(cli, repository):
    cli.write("pyproject.toml", CONFIG.format(target=f"{repository}/tests/faults/floor_divide_int_min_crash.py:build"))
    checked = cli(
        "check", "divider", "--seed", "3", "--tolerance", "0.01", "--tolerance-reason", "it's fine", "--out", "c"
    )
    [command] = [result["explain"] for result in cli.results("c") if result["explain"]]
    assert command in checked.stdout
    printed = cli(*shlex.split(command)[1:], code=1).stdout
    found = json.loads((cli.folder / "reports/explain/explain.json").read_text())
    assert (found["schema"], found["status"], found["module"]) == (1, "crash", "")
    assert (found["stage"], found["operator"]) == ("runtime_kernel", "aten.floor_divide")
    assert found["source"].endswith("floor_divide_int_min_crash.py:11")
    assert "a kernel of the runtime" in printed
    assert "reproducer: reports/explain/reproducer.py" in " ".join(printed.split())
    script = (cli.folder / found["reproducer"]).read_text()
    assert f"onnxruntime {found['versions']['onnxruntime']}" in script.replace("\n#", "")
    crashed = cli(found["reproducer"], program=("-c", WITHOUT_TORCHPARITY))
    assert crashed.code < 0

    correct = f"{repository}/tests/faults/control_tiny_outputs.py:build"
    again = cli("explain", correct, "--backend", "torchscript-onnx", code=0)
    assert "nothing to explain" in again.stdout
    assert not (cli.folder / found["reproducer"]).exists()
    assert list(cli.folder.glob("reports/explain/previous/*/reproducer.py"))


def test_a_model_that_hangs_ends_at_the_timeout(cli):
    cli.write("model.py", "import time\n\ndef build():\n    time.sleep(600)\n")
    finished = cli("explain", "model.py:build", "--backend", "torchscript-onnx", "--timeout", "1", "--out", "o", code=1)
    found = json.loads((cli.folder / "o/explain.json").read_text())
    assert (found["status"], found["complete"], found["reproducer"]) == ("timeout", False, None)
    assert "timeout" in finished.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--backend inductor", "takes a TARGET"),
        ("--suite timm_models --backend inductor", "--suite with --model"),
        ("timm:resnet18", "name the back end"),
        ("timm:resnet18 --backend eager --backend inductor", "one --backend"),
        ("--suite timm_models --model lcnet_05 --backend inductor", "Did you mean 'lcnet_050'"),
        ("--suite operators --model abs --backend inductor", "one operator already"),
    ],
)
def test_bad_usage_is_refused(cli, arguments, message):
    assert message in cli("explain", *arguments.split(), code=2).stderr
    assert not (cli.folder / "reports").exists()
