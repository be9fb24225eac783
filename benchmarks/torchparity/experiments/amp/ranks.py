"""One job under torchrun. The worker starts it, and passes on to the scheduler what rank 0 reports."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from torchparity.experiments.amp import worker
from torchparity.experiments.amp.plan import Settings
from torchparity.measure import devices
from torchparity.results.record import Case, Result, Stage
from torchparity.runner.channel import Channel, Task

_TASK, _REPORTS = "task.json", "reports"
_POLL_SECONDS = 0.2


class _Reporter:
    """A rank's stand-in for the channel. Rank 0 writes to a named pipe, and the others keep quiet."""

    def __init__(self, pipe: Path | None) -> None:
        self._pipe = pipe

    def working_on(self, cases: list[Case]) -> None:
        self._send(working_on=[case.case_id for case in cases])

    def stage(self, stage: Stage) -> None:
        self._send(stage=stage)

    def deliver(self, result: Result) -> None:
        self._send(result=result.model_dump_json())

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        yield  # The supervisor has asked for the machine already.

    def _send(self, **message: Any) -> None:
        if self._pipe:
            with self._pipe.open("a", encoding="utf-8") as pipe:
                pipe.write(json.dumps(message) + "\n")


def supervise(task: Task, channel: Channel) -> None:
    """If torchrun fails, so does this worker: the scheduler then blames one case and starts the rest again."""
    (task.scratch / _TASK).write_text(task.model_dump_json(), encoding="utf-8")
    os.mkfifo(task.scratch / _REPORTS)
    command = [
        *(sys.executable, "-P", "-m", "torch.distributed.run", "--nnodes=1", "--rdzv-backend=c10d"),
        *("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", f"--log-dir={task.scratch}"),
        *(f"--nproc-per-node={task.cases[0].variant['nproc']}", "--no-python"),
        *(sys.executable, "-P", "-m", __name__, str(task.scratch)),
    ]
    with ExitStack() as stack:
        if task.cases[0].scenario == "performance":
            stack.enter_context(channel.exclusive())
        # Open for writing too, so that the pipe does not end between two reports.
        pipe = stack.enter_context((task.scratch / _REPORTS).open("r+b", buffering=0))
        torchrun = subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": str(task.threads)})
        pending, unread, active = {case.case_id: case for case in task.cases}, b"", False
        while pending:
            ended = torchrun.poll() is not None
            if wait([pipe.fileno()], 0 if ended else _POLL_SECONDS):
                *lines, unread = (unread + pipe.read(2**16)).split(b"\n")
                for line in lines:
                    active = _pass_on(json.loads(line), pending, channel)
            elif ended and not active and len(pending) < len(task.cases):
                # A case has failed and said why. Its ranks are gone, so the rest need new ones.
                break
            elif ended:
                print(f"torchrun ended with code {torchrun.returncode}; the log has each rank's error", flush=True)
                os._exit(1)
        torchrun.wait()
    if pending:
        (task.scratch / _REPORTS).unlink()
        supervise(task.model_copy(update={"cases": list(pending.values())}), channel)


def _pass_on(message: dict[str, Any], pending: dict[str, Case], channel: Channel) -> bool:
    """Returns whether a case is under way."""
    if "result" in message:
        result = Result.model_validate_json(message["result"])
        del pending[result.case_id]
        channel.deliver(result)
    elif "stage" in message:
        channel.stage(Stage(message["stage"]))
    else:
        channel.working_on(pending[case_id] for case_id in message["working_on"])
    return "result" not in message


def _be_rank(scratch: Path) -> None:
    task, rank = Task.model_validate_json((scratch / _TASK).read_bytes()), int(os.environ["RANK"])
    if cards := Settings.model_validate(task.settings).cards:
        task = task.model_copy(update={"card": cards[rank]})
    worker.warm_up()
    devices.use(task.device)
    dist.init_process_group(dist.get_default_backend_for_device(torch.device(task.device)))
    worker.run_cases(task, _Reporter(scratch / _REPORTS if rank == 0 else None), rank)
    dist.destroy_process_group()


if __name__ == "__main__":
    _be_rank(Path(sys.argv[1]))
