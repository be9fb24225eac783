"""Checking programs on a back end, in a child process that may crash or hang without ending the search."""

import gc
import re
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from torchparity.backends.base import BaseBackend
from torchparity.calls.quantity import Kind
from torchparity.check import pipeline
from torchparity.check.outcome import Outcome
from torchparity.check.workspace import Workspace
from torchparity.common.collector import YOUNG_OBJECTS
from torchparity.hardware import devices
from torchparity.models.axis import Axis
from torchparity.models.case_options import CaseOptions
from torchparity.models.target import Target
from torchparity.results.failure import CaseFailed, Steps
from torchparity.runner.channel import Channel
from torchparity.runner.forkserver import CopyOfThisProcess
from torchparity.runner.isolated import Isolated
from torchparity.workflows.explain.scripts.program import run_file
from torchparity.workflows.fuzz.programs import evaluation, source
from torchparity.workflows.fuzz.programs.program import OTHER_SIZE, Program

_MODULE = "fuzzed_program"
Form = Literal["itself", "screening", "graph", "unbuilt"]


def as_target(program: Program | Path, folder: Path) -> Target:
    """What the file of a finding builds, but without the time that writing and parsing every value takes."""
    if isinstance(program, Path):
        built: Target = run_file(program, _MODULE).build()
        return built
    weights = {each.name: evaluation.fresh(each, 0) for each in program.inputs if each.is_weight}
    text = f"{source.imports(program)}\n{source.model(program, [f'weights[{name!r}]' for name in weights])}\n"
    (path := folder / f"program_{hash(text) % 2**32:08x}.py").write_text(text, encoding="utf-8")
    example, *more = (evaluation.passed(program, sample) for sample in range(program.sample_count))
    dims = program.dynamic_dims()
    return Target(
        run_file(path, _MODULE, weights=weights).Model(),
        example,
        more_inputs=more,
        dynamic_axes=[Axis(source.AXIS, dims, sizes=[OTHER_SIZE])] if dims else [],
        probes=False,
        loss_on=program.loss_on,
    )


@dataclass
class Checker:
    backend: BaseBackend
    scratch: Path
    device: str = "cpu"
    threads: int = 1  # The tensors are too small for more to help.
    timeout: float = 300.0

    def __post_init__(self) -> None:
        self.folder = self.scratch / "check"  # holds the files of the latest check
        self.forms: dict[Form, BaseBackend] = {"itself": self.backend, "screening": self.backend.for_screening()}
        if graph := self.backend.without_code():
            self.forms["graph"] = graph
        if unbuilt := self.backend.without_building():
            self.forms["unbuilt"] = unbuilt
        # The copy is made now, before the generator has run a backward pass.
        self.child = Isolated(CopyOfThisProcess(self.scratch, inherited=self), self.timeout)

    def options(self, has_gradients: bool) -> CaseOptions:
        return CaseOptions(training=has_gradients, search="off", device=self.device)

    def check(self, program: Program, form: Form = "itself", file: Path | None = None) -> Outcome:
        """On a form of the back end. With ``file``, check the target that was written for the program."""
        options = self.options(program.has_gradients)
        try:
            outcome: Outcome = self.child.call(_check, file or program, form, options)
        except CaseFailed as death:
            # Only the last words are logged. Exporters print whole graphs, which would fill the log.
            print(self.child.last_output.decode(errors="replace"))
            return Outcome.of(death)
        return outcome

    def workspace(self, channel: Channel) -> Workspace:
        """In the child: make it ready for a check, with an empty folder."""
        torch.set_num_threads(self.threads)
        devices.use(self.device)
        gc.set_threshold(YOUNG_OBJECTS)
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        return Workspace(self.folder, self.threads, Steps(channel.stage, verbose=False))

    def close(self) -> None:
        self.child.close()


def _check(channel: Channel, program: Program | Path, form: Form, options: CaseOptions) -> Outcome:
    checker: Checker = channel.inherited
    workspace = checker.workspace(channel)
    return pipeline.run_check(as_target(program, checker.folder), checker.forms[form], options, workspace).detached()


def positions_in(text: str) -> set[int]:
    """Of the joined programs whose values a line of code or a quantity names."""
    return {int(position) for position in re.findall(r"\bp(\d+)_", text)}


def differences(joined: Program, checked: Outcome) -> dict[int, list[str]]:
    """The quantities that differ, by the position of their program. Empty if that cannot be told."""
    found: dict[int, list[str]] = {}
    for quantity in checked.cause.differences if checked.cause else ():
        output = re.search(r"\bout\[(\d+)\]", quantity)
        owners = positions_in(joined.outputs[int(output[1])] if output else quantity)
        if not owners:
            return {}
        found.setdefault(min(owners), []).append(quantity)
    return found


def is_about_memory(quantities: Collection[str]) -> bool:
    """Whether all values are right, and only what an output shares its memory with is not."""
    return bool(quantities) and all(name.startswith(Kind.ALIAS.format("")) for name in quantities)
