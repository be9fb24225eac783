"""Running a command while watching its time and memory, for the benchmarks in this folder."""

import compileall
import os
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

import torchparity


@dataclass
class Usage:
    seconds: float = 0.0
    cpu_seconds: float = 0.0  # user and system, of all its processes
    peak_bytes: int = 0  # of all its processes together, with shared pages counted once
    parent_bytes: list[int] = field(default_factory=list)  # of the first process, over time


def watch(command: Sequence[str], *, memory: bool = False, exit_codes: Sequence[int] = (0,)) -> Usage:
    """Watching memory takes processor time, so measure time in a run without it."""
    usage, start, used = Usage(), time.perf_counter(), _children_cpu_seconds()
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen(list(command), stdout=output, stderr=subprocess.STDOUT)
        while memory and process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                usage.peak_bytes = max(usage.peak_bytes, sum(member.memory_full_info().pss for member in family))
                usage.parent_bytes.append(process.memory_info().rss)
            time.sleep(0.1)
        code = process.wait()
        usage.seconds, usage.cpu_seconds = time.perf_counter() - start, _children_cpu_seconds() - used
        if code not in exit_codes:
            output.seek(0)
            raise SystemExit(f"{' '.join(command)} exited with {code}:\n{output.read().decode()[-2000:]}")
    return usage


def _children_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def compile_torchparity() -> None:
    """As an install does. An editable one is compiled anew by each process, where PYTHONDONTWRITEBYTECODE is set."""
    compileall.compile_dir(Path(torchparity.__file__).parent, quiet=2)


def target(label: str, value: float, limit: float, unit: str = "") -> bool:
    """Print a figure beside its limit, and say whether it holds."""
    print(f"{label}: {value:.3g}{unit} (limit {limit:g}{unit}) {'ok' if value <= limit else 'MISSED'}")
    return value <= limit
