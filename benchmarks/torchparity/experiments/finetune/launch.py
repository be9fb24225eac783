"""Several processes, as ``accelerate launch`` or torchrun starts them.

The first process runs the command as usual, one case at a time, and alone writes and prints. Its worker
posts each case in the launcher's store. Every other process forks a worker of its own for each case posted.
"""

import os
import pkgutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from torchparity.errors import UsageError
from torchparity.results.failure import Steps
from torchparity.runner import process
from torchparity.runner.channel import Task

_POSTED, _ENDED = "torchparity/posted", "torchparity/ended"
_POLL_SECONDS = 0.2
_JOIN_LIMIT = timedelta(minutes=10)


def processes() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    for name in ("DEEPSPEED", "FSDP", "MEGATRON_LM"):
        if os.environ.get(f"ACCELERATE_USE_{name}", "").lower() in ("true", "1"):
            raise UsageError(f"finetune runs on one process or data-parallel; launch it without {name}")
    size = os.environ.get("WORLD_SIZE", "")
    if not size.isdigit() or int(size) < 2:
        if int(os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ.get("PMI_SIZE") or 1) > 1:
            raise UsageError("finetune does not run under mpirun; use `accelerate launch --multi_gpu`, or torchrun")
        return 0, 1
    if missing := [name for name in ("RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise UsageError(f"WORLD_SIZE is {size}, but {missing[0]} is not set; use `accelerate launch`, or unset it")
    return int(os.environ["RANK"]), int(size)


def own_card(kind: str) -> str:
    return f"{kind}:{os.environ['LOCAL_RANK']}"


def _store(*, may_host: bool = False) -> Any:
    import torch.distributed as dist

    hosts = may_host and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(*address, is_master=hosts, timeout=_JOIN_LIMIT, wait_for_workers=False)
    return dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)


def _join(store: Any, number: int, device: str) -> None:
    import torch.distributed as dist

    from torchparity.measure import devices

    devices.use(device)
    rank, size = processes()
    own = dist.PrefixStore(f"torchparity/group-{number}", store)
    dist.init_process_group(dist.get_default_backend_for_device(device), store=own, rank=rank, world_size=size)


@contextmanager
def leading() -> Iterator[None]:
    """Around the first process's run: however it ends, the others are told."""
    store = _store(may_host=True)
    try:
        yield
    finally:
        store.set(_ENDED, "")
        time.sleep(3 * _POLL_SECONDS)  # If the store is this process's own, they must read that before it goes.


def summon(task: Task) -> None:
    """In the first process's worker: have the others run this task too."""
    store = _store()
    number = store.add(_POSTED, 1)
    store.set(f"{_POSTED}-{number}", task.model_dump_json())
    _join(store, number, task.device)


def follow(preload: Sequence[str]) -> None:
    """The whole run of every process but the first."""
    for name in preload:
        pkgutil.resolve_name(name.partition(":")[0])
    store, started, pid = _store(), 0, None
    with tempfile.TemporaryDirectory(prefix="torchparity-", ignore_cleanup_errors=True) as scratch:
        try:
            while not store.check([_ENDED]):
                if (number := store.add(_POSTED, 0)) > started:
                    _end(pid)  # The first process has moved on, so that case is over.
                    started, pid = number, process.fork(lambda: _work(number, Path(scratch)))
                time.sleep(_POLL_SECONDS)
        finally:
            _end(pid)


def _end(pid: int | None) -> None:
    if pid is not None:
        process.kill_tree(pid)
        os.waitpid(pid, 0)


def _work(number: int, scratch: Path) -> None:
    from torchparity.experiments.finetune import worker

    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Errors still reach the launcher's terminal.
    store = _store()
    task = Task.model_validate_json(store.get(f"{_POSTED}-{number}"))
    card = task.card and own_card(task.cases[0].device)
    task = task.model_copy(update={"scratch": scratch / str(number), "card": card})
    _join(store, number, task.device)
    worker.run_case(task, Steps(), time.perf_counter)
