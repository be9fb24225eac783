"""A task on several processes that form one process group.

The scheduler's worker is rank 0, and alone reports results. It posts its task in a store, and each other rank forks a
process that runs the same task. Those ranks are either forked by the worker, or started from outside by ``accelerate
launch`` or torchrun. Of the runner, only this module imports ``torch.distributed``, and only when it is needed.
"""

import functools
import os
import pkgutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from torchparity.common.errors import UsageError
from torchparity.runner import process
from torchparity.runner.channel import Channel, Task

_POSTED, _ENDED = "torchparity/posted", "torchparity/ended"
_POLL_SECONDS = 0.2
_JOIN_LIMIT = timedelta(minutes=10)


def processes() -> tuple[int, int]:
    """This process's rank under an outside launcher, and how many there are."""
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


def launched_device(kind: str) -> str:
    return f"{kind}:{os.environ['LOCAL_RANK']}"


def _launchers_store(*, may_host: bool = False) -> Any:
    import torch.distributed as dist

    hosts = may_host and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(*address, is_master=hosts, timeout=_JOIN_LIMIT, wait_for_workers=False)
    return dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)


def _join(store: Any, number: int, task: Task, size: int) -> None:
    import torch.distributed as dist

    from torchparity.hardware import devices

    devices.use(task.device)
    own = dist.PrefixStore(f"torchparity/group-{number}", store)
    dist.init_process_group(
        dist.get_default_backend_for_device(task.device), store=own, rank=task.rank, world_size=size
    )


def _post(store: Any, task: Task, size: int) -> None:
    number = store.add(_POSTED, 1)
    store.set(f"{_POSTED}-{number}", task.model_dump_json())
    _join(store, number, task, size)


def _run_posted(connect: Callable[[], Any], number: int, size: int, **own: Any) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Errors still reach the log, or the launcher's terminal.
    store = connect()
    task = Task.model_validate_json(store.get(f"{_POSTED}-{number}")).model_copy(update=own)
    _join(store, number, task, size)
    pkgutil.resolve_name(task.entry)(task, Channel(None))


def fork_others(task: Task, size: int, accelerators: Sequence[str]) -> None:
    """In a worker that has not used its device yet: start the other ranks here. They end when it does."""
    import torch.distributed as dist

    connect = functools.partial(dist.FileStore, str(task.scratch / "store"))
    for rank in range(1, size):
        own = {"rank": rank, "accelerator": accelerators[rank] if accelerators else None}
        process.fork(functools.partial(_run_posted, connect, 1, size, **own))
    _post(connect(), task, size)


def call_launched(task: Task) -> None:
    """In a worker: have the ranks of the outside launcher run this task too."""
    _post(_launchers_store(), task, processes()[1])


@contextmanager
def leading() -> Iterator[None]:
    """Around the whole run of the launcher's first process: however it ends, the others are told."""
    store = _launchers_store(may_host=True)
    try:
        yield
    finally:
        store.set(_ENDED, "")
        time.sleep(3 * _POLL_SECONDS)  # If the store is this process's own, they must read that before it goes.


def follow(preload: Sequence[str], accelerator: str | None) -> None:
    """The whole run of each other process of the launcher."""
    for name in preload:
        pkgutil.resolve_name(name.partition(":")[0])
    store, (rank, size), started, pid = _launchers_store(), processes(), 0, None
    with tempfile.TemporaryDirectory(prefix="torchparity-", ignore_cleanup_errors=True) as scratch:
        try:
            while not store.check([_ENDED]):
                if (number := store.add(_POSTED, 0)) > started:
                    _end(pid)  # The first process has moved on, so that case is over.
                    own = {"rank": rank, "accelerator": accelerator, "scratch": Path(scratch, str(number))}
                    started, pid = (
                        number,
                        process.fork(functools.partial(_run_posted, _launchers_store, number, size, **own)),
                    )
                time.sleep(_POLL_SECONDS)
        finally:
            _end(pid)


def _end(pid: int | None) -> None:
    if pid is not None:
        process.kill_tree(pid)
        os.waitpid(pid, 0)
