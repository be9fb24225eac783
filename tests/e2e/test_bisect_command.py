"""``torchparity bisect`` on the releases of a small package, which pip finds in a local folder."""

import json
import os
import zipfile

import pytest

MODEL = """
import gadget, torch

def build():
    return torch.nn.AvgPool2d(2, divisor_override=gadget.DIVISOR), (torch.randn(1, 1, 4, 4),)
"""
RELEASES = {
    "1.0": ("DIVISOR = 1", ""),  # which the exporter ignores
    "1.1": ("raise RuntimeError('broken release')", ""),
    "1.2": ("DIVISOR = None", "gadget-missing"),
    "1.10": ("from gadget_core import DIVISOR", "gadget-core"),
}


def wheel(folder, name, version, code, requires=""):
    stem = name.replace("-", "_")
    info = f"{stem}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {other}\n" for other in ["packaging", *requires.split()])
    files = {
        f"{stem}.py": code,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in files)
    with zipfile.ZipFile(path := folder / f"{stem}-{version}-py3-none-any.whl", "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return path


@pytest.fixture
def bisect(cli):
    (wheels := cli.folder / "wheels").mkdir()
    for version, release in RELEASES.items():
        wheel(wheels, "gadget", version, *release)
    wheel(wheels, "gadget-core", "3", "DIVISOR = None")
    with zipfile.ZipFile(wheels / "gadget-1.0-py3-none-any.whl") as archive:
        archive.extractall(cli.folder / "site")
    cli.write("model.py", MODEL)
    cli.env = {key: value for key, value in cli.env.items() if not key.startswith("PIP_")} | {
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": str(wheels),
        "PYTHONPATH": str(cli.folder / "site"),
        "XDG_CACHE_HOME": str(cli.folder / "cache"),
    }
    return lambda flags, code: cli(
        "bisect", "model.py:build", "--backend", "torchscript-onnx", *flags.split(), code=code
    )


@pytest.mark.nightly
def test_a_fix_is_found_past_releases_that_do_not_install_or_import(cli, bisect):
    printed = bisect("--package Gadget --good 1.10 --bad 1.0", 0).stdout
    assert "gadget 1.1: does not import: RuntimeError: broken release" in printed
    assert "gadget 1.2: does not install" in printed
    assert "from fail_accuracy to pass in the range after gadget 1.0, up to 1.10" in printed
    assert "gadget-core (as installed to 3)" in printed
    found = json.loads((cli.folder / "reports/bisect/bisect.json").read_text())
    assert (found["last_good"], found["first_bad"], found["undecided"]) == ("1.10", "1.0", ["1.2", "1.1"])
    assert found["tried"][0]["overlay"] == {"gadget": "1.10", "gadget-core": "3"}  # and not what was there already
    assert (cli.folder / "site/gadget.py").read_text() == RELEASES["1.0"][0]
    assert not (cli.folder / "site/gadget_core.py").exists()

    (cli.folder / "wheels/gadget-1.1-py3-none-any.whl").unlink()  # Only the cache has it now.
    assert "--good 1.1 does not import" in bisect("--package gadget --good 1.1 --bad 1.0", 2).stderr
    assert list(cli.folder.glob("reports/bisect/previous/bisect-*.json"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--package onnxruntme --good 1 --bad 2", "Did you mean 'onnxruntime'"),
        ("--package gadget --good new --bad 2", "take versions such as"),
        ("--package gadget --good 1.0 --bad 1.0.0", "are both 1.0"),
        ("--package timm --good 1 --bad 2", "cannot list the releases of timm"),
    ],
)
def test_bad_usage_is_refused(bisect, flags, message):
    assert message in bisect(flags, 2).stderr
