"""Writing a failing program as a script that runs without torchparity, and proving that it fails."""

import runpy
import textwrap
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import jinja2
import torch

from torchparity.backends.diagnosis import Script
from torchparity.calls.quantity import Kind, Quantity
from torchparity.check.outcome import Outcome
from torchparity.common.files import write_text
from torchparity.comparisons.reference import answers
from torchparity.comparisons.reference.reference import Reference
from torchparity.results.failure import CaseFailed, cause_of
from torchparity.results.record import Status
from torchparity.runner import machine
from torchparity.runner.channel import Channel
from torchparity.runner.isolated import Isolated
from torchparity.workflows.explain.record import DATA, GRAPH, SCRIPT, Explanation
from torchparity.workflows.explain.scripts.program import Program

_WIDTH = 110
_SHARING = "which tensors share memory"
_TEST_HEADER = [
    "The part of the model that fails, with the workaround. It exits with 0 if that part then agrees with eager.",
    "Without the workaround, the same script was seen to fail.",
]


def render(template: Path, **values: object) -> str:
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(template.read_text(encoding="utf-8")).render(values)


@dataclass(frozen=True)
class Draft:
    program: Program
    reference: Reference
    fault: Outcome
    backend_name: str
    script: Script
    threads: int

    @property
    def needs(self) -> list[str]:
        return [*self.program.needs, *self.script.needs]

    def text(self, header: list[str], data: str = "") -> str:
        """The script. ``data`` is an expression for its tensors, which are otherwise in a file beside it."""
        loaded = self.reference.loaded
        autocast = f', torch.autocast("{loaded.device.type}", {loaded.autocast_dtype})'
        return render(
            Path(__file__).with_suffix(".py.jinja"),
            header=header,
            data=data,
            code=self.program.code,
            script=self.script,
            loaded=loaded,
            threads=self.threads,
            sharing=_SHARING if self.fault.wrong and self.fault.wrong.kind == Kind.ALIAS else "",
            grad_inputs=sorted(self.reference.grad_inputs),
            autocast=autocast if loaded.autocast_dtype else "",
        )

    def write(self, folder: Path, found: Explanation, name: str = SCRIPT) -> None:
        write_text(folder / name, self.text(self._header(found) if name == SCRIPT else _TEST_HEADER))
        allowed = self.tolerances(lambda each: each.kind == Kind.OUTPUT or each == self.fault.wrong)
        data = {"weights": self.program.weights, "inputs": self.program.inputs, "allowed": allowed}
        torch.save(data, (folder / name).with_suffix(".pt"))
        if self.script.graph:
            (folder / GRAPH).write_bytes(self.script.graph)

    def _header(self, found: Explanation) -> list[str]:
        verb = {Status.FAIL_ACCURACY: "differs from eager", Status.CRASH: "crashes"}.get(self.fault.status, "fails")
        facts = machine.environment(self.threads).machine
        paragraphs = [
            f"{found.operator or 'This module'} {verb} with {self.backend_name} (stage: {found.stage}).",
            self.fault.detail,
            "",
            f"Run it with {DATA} beside it. It exits with 0 once the fault is gone.",
            *([f"It also needs: {', '.join(self.needs)}."] if self.needs else []),
            f"Seen with {', '.join(f'{name} {version}' for name, version in found.versions.items())}",
            f"on {facts['platform']}, {facts['cpu']}, device {self.reference.loaded.device}.",
        ]
        printable = ("".join(c if c.isprintable() else " " for c in text) for text in paragraphs)
        return [line for text in printable for line in textwrap.wrap(text, _WIDTH) or [""]]

    def tolerances(self, is_compared: Callable[[Quantity], bool]) -> list[dict[str, torch.Tensor]]:
        """For each input, the tolerance of each quantity that the script compares."""
        found, wrong = [], self.fault.wrong
        for trial in self.reference.trials:
            answer = answers.of(self.reference, trial)
            bounds = {
                str(name): torch.as_tensor(expected.allowed(), dtype=torch.float64)
                for name, expected in (answer.values | answer.effects).items()
                if is_compared(name)
            }
            if wrong and wrong.kind in (Kind.ARGUMENT, Kind.BUFFER):
                bounds.setdefault(str(wrong), torch.zeros(()))  # Eager leaves it as it was.
            if wrong and wrong.kind == Kind.ALIAS:
                bounds[_SHARING] = torch.zeros(())
            found.append(bounds)
        return found


def fails(script: Path, fault: Outcome, child: Isolated) -> bool:
    """Whether a script fails for the right reason, in a new process."""
    child.end_child()
    try:
        return bool(child.call(_shows, script, fault))
    except CaseFailed as death:
        return death.status == fault.status


def passes(script: Path, child: Isolated) -> bool:
    """In a new process."""
    child.end_child()
    try:
        return bool(child.call(_ends_well, script))
    except CaseFailed:
        return False


def _ends_well(channel: Channel, script: Path) -> bool:
    try:
        runpy.run_path(str(script), run_name="__main__")
    except Exception:
        traceback.print_exc()
        return False
    return True


def _shows(channel: Channel, script: Path, fault: Outcome) -> bool:
    try:
        runpy.run_path(str(script), run_name="__main__")
    except Exception as error:
        traceback.print_exc()
        if fault.status == Status.FAIL_ACCURACY:
            raiser = traceback.extract_tb(error.__traceback__)[-1].name
            return isinstance(error, AssertionError) and raiser in ("compare", "assert_parity")
        return fault.cause is not None and cause_of(error).gist == fault.cause.gist
    return False
