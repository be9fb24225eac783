"""Whether a check fits in memory, and making room where the model and the back end's copy do not both fit."""

import tempfile
from pathlib import Path

import psutil

from torchparity.backends.base import BaseBackend
from torchparity.calls import state, weight_files
from torchparity.calls.operators import is_plain
from torchparity.comparisons.reference import answers
from torchparity.comparisons.reference.reference import Reference
from torchparity.measure import memory
from torchparity.models.case_options import CaseOptions
from torchparity.models.loaded import CASTS, LoadedModel
from torchparity.results.failure import CaseFailed, Steps
from torchparity.results.record import Stage, Status
from torchparity.runner import machine

# A check is refused only by what it is sure to need, so these are the least that any model takes.
_TRAINING_BYTES = 20  # for each trained parameter: its gradient and its value before the step, and both in float64
# Room is made well before that, since it costs only time.
_USUAL_OVER_LEAST, _WORKING_SHARE = 1.5, 0.5
IN_FILES = "the model and the back end's copy might not both have fitted in memory, so eager ran from temporary files"


def refuse_to_build(parameters: int, options: CaseOptions, free: int) -> None:
    """Before any of a library's model is allocated."""
    is_trained = options.training and options.device == "cpu"
    needed = parameters * ((2 if options.built_in else 4) + _TRAINING_BYTES * is_trained)
    if needed > free:
        advice = "" if options.reduced or options.pretrained else "; --reduced builds fewer layers"
        what = f"not built: checking {parameters / 1e9:.2f} billion parameters"
        raise CaseFailed(Status.OOM, Stage.PLAN, _shortage(what, needed, free) + advice)


def refuse_to_check(loaded: LoadedModel, backend: BaseBackend, free: int) -> None:
    """Before a loaded model is run. ``free`` is what there was before it was loaded."""
    if loaded.device.type != "cpu":
        return
    weights = _weight_bytes(loaded)
    needed, advice = _copies(loaded, backend), ""
    if loaded.training:
        trained = sum(each.numel() for each in loaded.module.parameters() if each.requires_grad)
        needed += weights + trained * _TRAINING_BYTES
    elif needed and not _has_disk():
        advice = ". With TMPDIR on a disk, it would take " + _size(needed) if needed <= free else ""
        needed += weights
    if needed > free:
        what = f"not started: checking {_size(weights)} of weights on this back end"
        raise CaseFailed(Status.OOM, Stage.PLAN, _shortage(what, needed, free) + advice)


class Room:
    """One for each loaded model."""

    def __init__(self) -> None:
        self._in_files: weight_files.InFiles | None = None

    def make(self, reference: Reference, backend: BaseBackend, steps: Steps) -> None:
        """Compute the reference first, and free the model's memory. Eager can still run, so no input is left out."""
        loaded = reference.loaded
        weights = _weight_bytes(loaded)
        copies = _copies(loaded, backend)
        if self._in_files or not copies or weights < weight_files.LARGE_MODEL or loaded.device.type != "cpu":
            return
        memory.return_freed()
        if copies * _USUAL_OVER_LEAST + weights * _WORKING_SHARE <= machine.free_memory() or not _has_disk():
            return
        for trial in () if loaded.requirements else reference.trials:
            with steps.attempt(Stage.REFERENCE, Status.EAGER_FAIL_TO_RUN, f"on input '{trial.name}'"):
                answers.of(reference, trial)
        with steps.attempt(Stage.REFERENCE, Status.EAGER_FAIL_TO_RUN, "moving the weights to files"):
            # A buffer that a call changes may be resized, which one in a file cannot be.
            changing = {id(buffer) for name, buffer in loaded.module.named_buffers() if name in reference.changed}
            self._in_files = weight_files.InFiles(w for w in state.weights(loaded.module) if id(w) not in changing)
        memory.return_freed()
        reference.notes.append(IN_FILES)

    def bring_back(self) -> None:
        """For timing, where a model that is read from a disk would make any back end look fast."""
        if not self._in_files:
            return
        memory.return_freed()
        needed, free = self._in_files.bytes, machine.free_memory()
        if needed > free:
            raise CaseFailed(Status.OOM, Stage.TIMING, _shortage("not timed: eager beside the back end", needed, free))
        self._in_files.bring_back()
        self._in_files = None


def _weight_bytes(loaded: LoadedModel) -> int:
    return memory.tensor_bytes(filter(is_plain, state.weights(loaded.module)))


def _copies(loaded: LoadedModel, backend: BaseBackend) -> int:
    weights = _weight_bytes(loaded)
    halves = (each for each in state.weights(loaded.module) if is_plain(each) and each.dtype in CASTS.values())
    return backend.least_memory(weights, is_half=memory.tensor_bytes(halves) > weights / 2)


def _has_disk() -> bool:
    """Whether temporary files are on one. On many systems they are in memory themselves."""
    folder = Path(tempfile.gettempdir()).resolve()
    mounts = [each for each in psutil.disk_partitions(all=True) if folder.is_relative_to(each.mountpoint)]
    mounts.sort(key=lambda each: len(each.mountpoint))
    return not mounts or mounts[-1].fstype not in ("tmpfs", "ramfs")


def _shortage(what: str, needed: float, free: int) -> str:
    return f"{what} takes at least {_size(needed)}, and {_size(free)} are free"


def _size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
