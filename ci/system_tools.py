"""The programs that some tests need. Run as a script, it installs those that are missing, as far as it can.
It then writes the variables that they need to .nox/tools/environment.json.

As a pytest plugin, it skips a test marked ``needs(TOOL)`` where the tool is missing, and says what to install.
In CI such a test fails.
"""

import ctypes.util
import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

HOME = Path(__file__).parents[1].resolve() / ".nox" / "tools"
ADVICE = {
    "browser": "install Chromium, as with `apt-get install chromium`",
    "g++": "install a C++ compiler, as with `apt-get install g++`",
    "actionlint": "install actionlint, as with `go install github.com/rhysd/actionlint/cmd/actionlint@latest`",
    "vulkan": "install a Vulkan driver, or micromamba so that `nox -s webgpu` can install Mesa's",
}
_NAMES = {"browser": ("chromium", "chromium-browser", "google-chrome"), "g++": (os.environ.get("CXX", "g++"),)}
_INSTALL_SECONDS = 600


def find(tool: str) -> str | None:
    if tool == "vulkan":
        return _vulkan_of_a_gpu() or _software_vulkan()
    path = os.pathsep.join([os.environ.get("PATH", ""), str(HOME / "bin"), str(HOME / "conda" / "bin")])
    found = [shutil.which(name, path=path) for name in _NAMES.get(tool, (tool,))]
    found += map(str, HOME.glob("playwright/*/*/*headless?shell")) if tool == "browser" else ()
    return next(filter(None, found), None)


def _vulkan_of_a_gpu() -> str | None:
    """The loader. Some virtual machines have a display adapter, but no render node."""
    has_gpu = any(Path("/dev").glob("dri/renderD*")) or Path("/dev/nvidia0").exists()
    return ctypes.util.find_library("vulkan") if has_gpu else None


def _software_vulkan() -> str | None:
    return next(map(str, HOME.glob("vulkan/share/vulkan/icd.d/lvp_icd*.json")), None)


def environment(tool: str) -> dict[str, str]:
    """The variables that make other programs use a tool that was installed here."""
    driver = _software_vulkan() if tool == "vulkan" and not _vulkan_of_a_gpu() else None
    if driver is None:
        return {}
    # The loader gets a folder of its own, since the other libraries beside it would take the place of torch's.
    loader = HOME / "vulkan" / "loader" / "libvulkan.so.1"
    loader.parent.mkdir(exist_ok=True)
    if not loader.exists():
        loader.symlink_to(Path("..", "lib", loader.name))
    libraries = os.pathsep.join(filter(None, [str(loader.parent), os.environ.get("LD_LIBRARY_PATH")]))
    return {"VK_ICD_FILENAMES": driver, "LD_LIBRARY_PATH": libraries, "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1"}


def _installers(tool: str) -> list[list[list[str]]]:
    """Each way is a list of commands. System packages are installed only by root, as in a container."""
    ways = []
    if tool == "vulkan":  # The Mesa of Debian 12 is too old for WebGPU.
        create = ["create", "-qy", "-p", str(HOME / tool), "--override-channels", "-c", "conda-forge"]
        ways += [[[manager, *create, "mesa-lavapipe>=26.2", "libvulkan-loader"]] for manager in ("micromamba", "conda")]
    if tool in _NAMES and os.geteuid() == 0:
        package = "chromium" if tool == "browser" else tool
        ways.append([["apt-get", "update", "-qq"], ["apt-get", "install", "-y", "-qq", package]])
    if tool == "browser":
        ways.append([[sys.executable, "-m", "playwright", "install", "chromium-headless-shell"]])
    if tool == "actionlint":
        ways.append([["micromamba", "create", "-qy", "-p", str(HOME / "conda"), "-c", "conda-forge", tool]])
        ways.append([["go", "install", "github.com/rhysd/actionlint/cmd/actionlint@v1.7.7"]])
    return [way for way in ways if shutil.which(way[0][0])]


def install(tool: str) -> None:
    places = {"PLAYWRIGHT_BROWSERS_PATH": str(HOME / "playwright"), "GOBIN": str(HOME / "bin")}
    env = os.environ | places | {"DEBIAN_FRONTEND": "noninteractive"}
    for way in _installers(tool):
        if not find(tool):
            print(f"{tool} is missing; trying: {' '.join(way[-1])}", flush=True)
            with suppress(subprocess.SubprocessError):
                for command in way:
                    subprocess.run(command, env=env, capture_output=True, timeout=_INSTALL_SECONDS, check=True)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"needs(tool): the test runs one of {', '.join(ADVICE)}")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    tools = [marker.args[0] for marker in item.iter_markers("needs")]
    for tool in tools + ["g++"] * item.nodeid.startswith("tests/inductor/"):
        if not find(tool):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{tool} is missing: {ADVICE[tool]}")


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    reasons = " ".join(str(report.longrepr) for report in terminalreporter.stats.get("skipped", []))
    for tool, advice in ADVICE.items():
        if count := reasons.count(f"{tool} is missing"):
            terminalreporter.write_line(
                f"{count} test(s) were skipped because {tool} is missing: {advice}", yellow=True
            )


if __name__ == "__main__":
    variables: dict[str, str] = {}
    for name in sys.argv[1:]:
        install(name)
        variables |= environment(name)
    HOME.mkdir(parents=True, exist_ok=True)
    (HOME / "environment.json").write_text(json.dumps(variables))
