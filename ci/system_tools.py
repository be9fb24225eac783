"""The programs that some tests need. Run as a script, it installs those that are missing, as far as it can.

As a pytest plugin, it skips a test marked ``needs(TOOL)`` where the tool is missing, and says what to install.
In CI such a test fails.
"""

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
}
_NAMES = {"browser": ("chromium", "chromium-browser", "google-chrome"), "g++": (os.environ.get("CXX", "g++"),)}
_INSTALL_SECONDS = 600


def find(tool: str) -> str | None:
    path = os.pathsep.join([os.environ.get("PATH", ""), str(HOME / "bin"), str(HOME / "conda" / "bin")])
    found = [shutil.which(name, path=path) for name in _NAMES.get(tool, (tool,))]
    found += map(str, HOME.glob("playwright/*/*/*headless?shell")) if tool == "browser" else ()
    return next(filter(None, found), None)


def _installers(tool: str) -> list[list[list[str]]]:
    """Each way is a list of commands. System packages are installed only by root, as in a container."""
    ways = []
    if tool != "actionlint" and os.geteuid() == 0:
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
    for name in sys.argv[1:]:
        install(name)
