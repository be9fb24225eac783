"""Running a command while watching its time and memory, for the benchmarks in this folder."""

import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import psutil


@dataclass
class Usage:
    seconds: float = 0.0
    peak_bytes: int = 0  # of all its processes together, with shared pages counted once
    parent_bytes: list[int] = field(default_factory=list)  # of the first process, over time


def watch(command: Sequence[str], *, memory: bool = False, exit_codes: Sequence[int] = (0,)) -> Usage:
    """Watching memory takes processor time, so measure time in a run without it."""
    usage, start = Usage(), time.perf_counter()
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen(list(command), stdout=output, stderr=subprocess.STDOUT)
        while memory and process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                usage.peak_bytes = max(usage.peak_bytes, sum(member.memory_full_info().pss for member in family))
                usage.parent_bytes.append(process.memory_info().rss)
            time.sleep(0.1)
        code = process.wait()
        usage.seconds = time.perf_counter() - start
        if code not in exit_codes:
            output.seek(0)
            raise SystemExit(f"{' '.join(command)} exited with {code}:\n{output.read().decode()[-2000:]}")
    return usage


def target(label: str, value: float, limit: float, unit: str = "") -> bool:
    """Print a figure beside its limit, and say whether it holds."""
    print(f"{label}: {value:.3g}{unit} (limit {limit:g}{unit}) {'ok' if value <= limit else 'MISSED'}")
    return value <= limit
