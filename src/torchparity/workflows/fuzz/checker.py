"""Checking programs on a back end, in a child process that may crash or hang without ending the search."""

import gc
import os
import re
import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from torchparity.backends.base import BaseBackend
from torchparity.check import pipeline
from torchparity.check.workspace import Workspace
from torchparity.hardware import devices
from torchparity.models.case_options import CaseOptions
from torchparity.models.target import Axis, Target, Tolerance
from torchparity.results.failure import Steps
from torchparity.results.record import Accuracy, Cause, CauseKind, Stage, Status
from torchparity.runner import process
from torchparity.workflows.fuzz.programs import evaluation, source
from torchparity.workflows.fuzz.programs.program import OTHER_SIZE, Program

_CHECKS_IN_A_PROCESS = 400  # Compilers keep what they have built, so a process grows.
_BEFORE_THE_BACK_END = (Stage.PLAN, Stage.LOAD, Stage.EAGER, Stage.REFERENCE)
_REFUSAL = re.compile(
    r"unsupported|not (yet |currently )?(support|implement)|NotImplemented|no .* support", re.IGNORECASE
)


@dataclass(frozen=True)
class Checked:
    status: Status
    stage: Stage
    detail: str = ""
    cause: Cause | None = None
    accuracy: Accuracy | None = None

    @property
    def symptom(self) -> str | None:
        """``wrong``, ``crash``, ``hang`` or ``error``, where the back end is to blame."""
        if self.stage in _BEFORE_THE_BACK_END or (
            self.cause and self.cause.kind in (CauseKind.NO_GRAPH, CauseKind.MACHINE)
        ):
            return None
        symptoms = {
            Status.FAIL_ACCURACY: "wrong",
            Status.CRASH: "crash",
            Status.TIMEOUT: "hang",
            Status.FAIL_TO_RUN: "error",
        }
        return symptoms.get(self.status)

    @property
    def is_right(self) -> bool:
        """A program whose outputs are constant is inconclusive as a model, but they were compared."""
        return self.status in (Status.PASS, Status.INCONCLUSIVE) and self.stage == Stage.COMPARE

    @property
    def says_unsupported(self) -> bool:
        cause = self.cause
        return bool(cause and (cause.lacking or _REFUSAL.search(f"{cause.error_type} {cause.message}")))

    def is_like(self, other: "Checked") -> bool:
        if self.symptom == other.symptom == "error":
            return (self.cause and self.cause.gist) == (other.cause and other.cause.gist)
        return self.symptom == other.symptom


def _module(text: str, path: Path, **names: Any) -> ModuleType:
    """Some back ends read a model's source, so it comes from a file."""
    module = sys.modules["fuzzed_program"] = ModuleType("fuzzed_program")
    vars(module).update(names, __file__=str(path))
    exec(compile(text, path, "exec"), vars(module))
    return module


def as_target(program: Program | Path, folder: Path) -> Target:
    """What the file of a finding builds, but without the time that writing and parsing every value takes."""
    if isinstance(program, Path):
        built: Target = _module(program.read_text(encoding="utf-8"), program).build()
        return built
    weights = {each.name: evaluation.tensor(each, 0).clone() for each in program.inputs if each.is_weight}
    text = f"{source.imports(program)}\n{source.model(program, [f'weights[{name!r}]' for name in weights])}\n"
    (path := folder / f"program_{hash(text) % 2**32:08x}.py").write_text(text, encoding="utf-8")
    example, *more = (
        tuple(evaluation.tensor(each, sample).clone() for each in program.arguments)
        for sample in range(program.sample_count)
    )
    dims = program.dynamic_dims()
    return Target(
        _module(text, path, weights=weights).Model(),
        example,
        more_inputs=more,
        dynamic_axes=[Axis(source.AXIS, dims, sizes=[OTHER_SIZE])] if dims else [],
        tolerance=Tolerance(evaluation.TOLERANCE, source.TOLERANCE_REASON),
        probes=False,
    )


@dataclass
class Checker:
    backend: BaseBackend
    folder: Path
    device: str = "cpu"
    threads: int = 1  # The tensors are too small for more to help.
    timeout: float = 300.0
    on_stage: Callable[[Stage], None] = lambda stage: None
    _child: tuple[int, Connection] | None = None
    _checks: int = 0

    def __post_init__(self) -> None:
        # Once a process has run a backward pass, autograd may refuse to run in any process that it forks. The generator
        # runs such passes, so the children come from a copy that is made before it does.
        self._control, theirs = Pipe()
        with theirs:
            self._spawner = process.fork(lambda: self._spawn(theirs))

    @property
    def _output(self) -> Path:
        """What the child printed during the last check. Exporters print whole graphs, which would fill the log."""
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        return self.folder.with_suffix(".log")

    def options(self, has_gradients: bool) -> CaseOptions:
        return CaseOptions(training=has_gradients, search="off", device=self.device)

    def check(self, program: Program, file: Path | None = None, *, is_quick: bool = False) -> Checked:
        """With ``file``, check the target that was written for the program. A quick check's failure may be no fault."""
        options = replace(self.options(program.has_gradients), perturb=not is_quick)
        checked: Checked = self.ask(_check, file or program, options)
        return checked

    def ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """What ``function(checker, steps, *arguments)`` returns in the child, or a ``Checked`` for the child's end."""
        if self._checks >= _CHECKS_IN_A_PROCESS:
            self._end_child()
        _, connection = self._child = self._child or self._start()
        self._checks += 1
        os.truncate(self._output, 0)
        stage, deadline = Stage.LOAD, time.monotonic() + self.timeout
        try:
            connection.send((function, arguments))
            while connection.poll(max(0.0, deadline - time.monotonic())):
                if not isinstance(reply := connection.recv(), Stage):
                    return reply
                if reply != stage:
                    self.on_stage(stage := reply)
        except (EOFError, ConnectionError):
            code = self._end_child(is_dead=True)
            print(self._output.read_text(encoding="utf-8", errors="replace")[-3000:])
            kind = CauseKind.MACHINE if code == -9 else CauseKind.CRASH
            return Checked(
                Status.CRASH, stage, f"the process {process.describe_exit(code)} during {stage}", Cause(kind=kind)
            )
        self._end_child()
        return Checked(Status.TIMEOUT, stage, f"still in {stage} after {self.timeout:g} s")

    def on(self, backend: BaseBackend) -> "Checker":
        return replace(self, backend=backend, _child=None, _checks=0)

    def close(self) -> None:
        self._end_child()
        process.kill_tree(self._spawner)
        os.waitpid(self._spawner, 0)

    def _end_child(self, *, is_dead: bool = False) -> int:
        """Returns its exit code."""
        if not self._child:
            return 0
        (pid, connection), self._child, self._checks = self._child, None, 0
        if is_dead:
            self._control.poll(5)  # Its connection closes just before it exits.
        process.kill_tree(pid)
        connection.close()
        return int(self._control.recv())

    def _start(self) -> tuple[int, Connection]:
        ours, theirs = Pipe()
        with theirs:
            send_handle(self._control, theirs.fileno(), self._spawner)
        return self._control.recv(), ours

    def _spawn(self, control: Connection) -> None:
        while True:
            with Connection(recv_handle(control)) as connection, self._output.open("ab") as output:
                pid = process.fork(lambda: self._serve(connection), output.fileno())
            control.send(pid)
            control.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

    def _serve(self, connection: Connection) -> None:
        torch.set_num_threads(self.threads)
        devices.use(self.device)
        gc.freeze()
        gc.set_threshold(50_000)
        while True:
            function, arguments = connection.recv()
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder.mkdir(parents=True)
            connection.send(function(self, Steps(lambda stage, _: connection.send(stage), verbose=False), *arguments))


def _check(checker: Checker, steps: Steps, program: Program | Path, options: CaseOptions) -> Checked:
    target, workspace = as_target(program, checker.folder), Workspace(checker.folder, checker.threads, steps)
    outcome = pipeline.run_check(target, checker.backend, options, workspace)
    return Checked(outcome.status, outcome.stage, outcome.detail, outcome.cause, outcome.accuracy)
