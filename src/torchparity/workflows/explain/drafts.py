"""Scripts that show a fault without torchparity, and their twins that show it gone with a workaround."""

import tempfile
import traceback
from dataclasses import dataclass, replace
from pathlib import Path

from torchparity.backends import workaround
from torchparity.backends.diagnosis import Script
from torchparity.backends.protocol import Request
from torchparity.backends.workaround import Defined
from torchparity.check.outcome import Outcome
from torchparity.check.pipeline import request_for
from torchparity.check.workspace import Workspace
from torchparity.common.errors import describe
from torchparity.results.record import Stage
from torchparity.workflows.explain.cause import Failing, Passed, Recorder, WrittenDraft
from torchparity.workflows.explain.checks import Checks
from torchparity.workflows.explain.parts import WHOLE, Part
from torchparity.workflows.explain.record import EXAMPLE_DATA, TEST, Explanation
from torchparity.workflows.explain.scripts import lifting
from torchparity.workflows.explain.scripts.program import Program
from torchparity.workflows.explain.scripts.reproducer import Draft

_IMPORTS = ("import sys", "", "sys.path.insert(0, str(Path(__file__).parent))", "import workaround")


@dataclass
class Drafter:
    checks: Checks
    scratch: Path
    record: Recorder

    def load(self, program: Program, part: Part) -> Part:
        """A piece of a tape has outputs of its own. Where the part's loss leaves some out, its own uses the first."""
        return replace(program.load(part.setting, self.scratch / "parts"), loss_on=["out[0]"] if part.loss_on else ())

    def from_source(self, part: Part, fault: Outcome) -> Failing | None:
        try:
            program = lifting.lift(part)
            paths = list(part.reference.output_paths) if part.loss_on else []
            lifted = replace(self.load(program, part), loss_on=[f"out[{paths.index(path)}]" for path in part.loss_on])
        except Exception as error:
            traceback.print_exc()
            self.record(f"the module could not be copied into a script: {describe(error, 200)}")
            return None
        outcome = self.checks.of(lifted)
        return Failing(program, lifted, outcome, "layer", part.name == WHOLE) if outcome.is_like(fault) else None

    def reproducers(self, failing: Failing, found: Explanation) -> list[WrittenDraft]:
        """In the order in which to try them."""
        written = []
        for script in self.checks.backend.scripts(self._request(failing), failing.fault.stage):
            if script.onnx_operators:
                self.record(onnx_operators=list(script.onnx_operators))
            draft, folder = self._draft(failing, script), Path(tempfile.mkdtemp(prefix="draft-", dir=self.scratch))
            draft.write(folder, found)
            written.append(WrittenDraft(folder, failing.fault, draft.needs, script.note))
        return written

    def add_test(self, folder: Path, failing: Failing, passed: Passed, found: Explanation) -> None:
        """The reproducer in that folder once more, with the workaround."""
        change, backend, lines = passed.change, passed.backend, []
        parts = backend._workaround
        if parts.rewrite and failing.is_whole_model:
            lines.append(f"workaround.rewrite(model.{failing.layer})")
        elif parts.rewrite:
            lines.append(f"workaround.rewrite(model, {[failing.layer]})")
        if Path(backend.workaround or "").with_name(EXAMPLE_DATA).exists():  # The script's call has no keywords.
            lines.append("example = tuple(new.to(x.device) for x, new in zip(example, workaround.stored().values()))")
        elif parts.example:
            lines.append("example, _ = workaround.example(example, {})")
        spelt = backend.model_copy(update=workaround.merged(dict(backend), change.settings))
        script = spelt.scripts(self._request(failing), Stage.EXPORT)[0]
        tables = (table.values() for table in change.settings.values() if isinstance(table, dict))
        named = [f"from workaround import {each}" for values in tables for each in values if isinstance(each, Defined)]
        convert, imports = "\n".join([*lines, script.convert]), [*script.imports, *_IMPORTS, *named]
        self._draft(failing, replace(script, convert=convert, imports=imports)).write(folder, found, TEST)

    def _request(self, failing: Failing) -> Request:
        workspace = Workspace(self.scratch / "graph", self.checks.threads)
        return request_for(failing.part.reference, self.checks.options, workspace)

    def _draft(self, failing: Failing, script: Script) -> Draft:
        checks = self.checks
        return Draft(
            failing.program, failing.part.reference, failing.fault, checks.backend.base, script, checks.threads
        )
