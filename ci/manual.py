"""Running the commands that a page of the manual opens with, and comparing what they print with the page."""

import os
import re
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TASK_PAGES = tuple(
    f"docs/{name}.md" for name in ("own-models", "quantised", "generation", "gate", "back-ends", "explain", "devices")
)
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e-?\d+)?")


def opening(page: Path) -> tuple[list[str], list[str]]:
    """The commands and the output of the first console block that shows any output."""
    for block in re.findall(r"```console\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        lines = block.replace("\\\n", "").splitlines()
        if shown := [line for line in lines if not line.startswith("$ ")]:
            return [line[2:] for line in lines if line.startswith("$ ")], shown
    raise ValueError(f"{page} shows no output")


def _outline(text: str) -> str:
    """Timings, and the last digits of results, differ from one machine to the next."""
    return re.sub(r"[ ─]+", " ", _NUMBER.sub("0", text))


def follow(page: Path, folder: Path, programs: Path) -> None:
    """Run a page's commands beside a copy of the examples. Raises if a line of the page is not printed."""
    commands, shown = opening(page)
    shutil.copytree(ROOT / "examples", folder / "examples")
    environment = {key: value for key, value in os.environ.items() if not key.startswith("GITHUB_")}
    environment["PATH"] = f"{programs}{os.pathsep}{environment['PATH']}"
    finished = subprocess.run(
        ["sh", "-c", "\n".join(commands)], cwd=folder, env=environment, capture_output=True, text=True, check=False
    )
    printed = finished.stdout + finished.stderr
    for line in shown:
        is_verdict = line.startswith(("PASSED", "FAILED"))
        pattern = ".*".join(re.escape(_outline(part).strip()) for part in line.split("..."))
        if not (line in printed if is_verdict else re.search(pattern, _outline(printed))):
            raise AssertionError(f"{page.name} shows {line!r}, but its commands print:\n{printed}")
