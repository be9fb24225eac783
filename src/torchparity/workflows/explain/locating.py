"""From a failing model to its submodule, operator, line, stage and optimization."""

import inspect
import linecache
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch

from torchparity.backends.diagnosis import FaultStage, as_if_tracing
from torchparity.calls.trial import EXAMPLE
from torchparity.check.outcome import Outcome
from torchparity.common.errors import describe
from torchparity.results.record import Stage
from torchparity.workflows.explain import frames, parts, python_path, segments, submodules, tape
from torchparity.workflows.explain.cause import Cause, Failing, Recorder
from torchparity.workflows.explain.checks import Checks
from torchparity.workflows.explain.drafts import Drafter
from torchparity.workflows.explain.parts import Part, common_path
from torchparity.workflows.explain.python_path import Parting
from torchparity.workflows.explain.tape import Step, Tape

_MOST_NAMED, _MOST_PARTINGS = 4, 50


class Locator:
    """``root`` fails as ``whole`` says. Its second input is the one that fails, unless the example does."""

    def __init__(
        self, root: Part, whole: Outcome, model: torch.nn.Module, checks: Checks, drafter: Drafter, record: Recorder
    ) -> None:
        self._root, self._whole, self._checks, self._drafter, self._record = root, whole, checks, drafter, record
        self._backend, self._modules, self._blamed = checks.backend, dict(model.named_modules()), ""
        self._paths = {id(root.module): ""} | {id(module): path for path, module in self._modules.items()}

    def cause(self) -> Cause:
        """The Python around the operators is the first suspect, since a part alone may hide what it has frozen."""
        self._blame("")
        is_exported = not (self._backend.compiles_when_called or self._whole.stage == Stage.EXPORT)
        if is_exported and self._whole.input != EXAMPLE and len(self._root.inputs) > 1:
            found = self._repeated_tensor() or self._frozen_decision()
            if found:
                return found
        return self._fast_path() or self._failing_operators()

    def _blame(self, path: str) -> None:
        self._blamed = path
        self._record(module=path, module_class=type(self._modules[path]).__name__)

    def _record_line(self, line: frames.Line) -> None:
        self._record(source=f"{Path(line[0]).absolute()}:{line[1]}", source_text=linecache.getline(*line).strip())

    def _of_the_example(self, part: Part, fault: Outcome, evidence: str) -> Cause:
        self._record(stage=FaultStage.CAPTURE, stage_evidence=evidence, direction="forward")
        scripted = self._drafter.from_source(part, fault)
        cause = Cause(self._root, self._whole, self._modules, self._blamed, part, fault, is_of_the_example=True)
        return replace(cause, scripted=[scripted] if scripted else [])

    def _repeated_tensor(self) -> Cause | None:
        root = self._root
        example, failing = root.inputs[:2]
        if set(example.repeats()) <= set(failing.repeats()):
            return None
        distinct = example.substitute(lambda _, tensor: tensor.clone())
        apart = replace(root, name=f"{root.name}, on distinct tensors", inputs=[distinct, *root.inputs[1:]])
        if not self._checks.of(apart).is_right:
            return None
        self._record(confirmed=True)
        names = " and ".join(example.repeats())
        evidence = f"the example passes one tensor twice, so the export does not read {names}. With two, it is right"
        return self._of_the_example(root, self._whole, evidence)

    def _frozen_decision(self) -> Cause | None:
        root = self._root
        example, failing, *others = root.inputs
        try:
            found = python_path.partings(root, example, failing, self._paths)
            partings = list(dict.fromkeys(islice(found, _MOST_PARTINGS)))
        except Exception:
            traceback.print_exc()
            return None
        if not partings:
            return None
        swapped = replace(root, name=f"{root.name}, exported on the failing input", inputs=[failing, example, *others])
        outcome = self._checks.of(swapped)
        if not outcome.is_right and (outcome.input in (None, EXAMPLE) or not outcome.is_fault):
            place = _place(partings[0])
            self._record(
                f"the failing input also takes another path at {place}. That is not the whole cause, since an export "
                "on that input fails too"
            )
            return None
        parting, rivals = self._harmful(partings)
        self._blame(parting.module)
        self._record_line(parting.line)
        self._record(operator=parting.escape, confirmed=None if rivals else True)
        later = [each for each in partings if each.module == parting.module and each != parting]
        if places := list(dict.fromkeys(map(_place, [*rivals, *later])))[:_MOST_NAMED]:
            self._record(f"the failing input also takes another path at {', '.join(places)}")
        evidence = (
            "this line goes another way on the failing input, and the export has kept the example's way. "
            "An export on the failing input is right on it"
        )
        cause = self._of_the_example(*self._failing_call_of(self._modules[parting.module]), evidence)
        return replace(cause, is_frozen=True)

    def _harmful(self, partings: Sequence[Parting]) -> tuple[Parting, list[Parting]]:
        """The first in a submodule that fails by itself, and those in further such. Another path may do no harm."""
        paths = list(dict.fromkeys(each.module for each in partings))
        if len(paths) == 1:
            return partings[0], []
        inner = {path: self._modules[path] for path in islice(filter(None, paths), _MOST_NAMED)}
        failing = [path for path, module in inner.items() if self._failing_call_of(module)[0].module is module]
        # A module also fails where only one inside it does.
        innermost = [path for path in failing if not any(other.startswith(f"{path}.") for other in failing)]
        harmful = [each for each in partings if each.module in innermost]
        if not harmful:
            return next((each for each in partings if each.module not in inner), partings[0]), []
        return harmful[0], [each for each in harmful if each.module != harmful[0].module]

    def _fast_path(self) -> Cause | None:
        """``nn.TransformerEncoder`` leaves zeros at the padded positions, but only in eager."""
        root, whole = self._root, self._whole
        layers = self._modules.items()
        paths = [path for path, each in layers if isinstance(each, torch.nn.TransformerEncoder) and not each.training]
        if not (paths and whole.wrong and torch.backends.mha.get_fastpath_enabled()):
            return None
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            is_cause = self._checks.of(replace(root, name=f"{root.name}, without eager's fast path")).is_right
        finally:
            torch.backends.mha.set_fastpath_enabled(True)
        if not is_cause:
            return None
        self._blame(paths[0])
        steps = (step for recorded in self._tapes(root)[:1] for step in recorded.steps)
        inside = (step.line for step in steps if step.line and common_path([step.module, paths[0]]) == paths[0])
        if line := next(inside, None):
            self._record_line(line)
        evidence = "eager's fast path gives zeros at the padded positions, and the captured graph does not"
        self._record(stage=FaultStage.CAPTURE, stage_evidence=evidence, direction="forward", confirmed=True)
        scripted = self._drafter.from_source(root, whole)
        cause = Cause(root, whole, self._modules, paths[0], root, whole, encoders=paths)
        return replace(cause, scripted=[scripted] if scripted else [])

    def _failing_call_of(self, module: torch.nn.Module) -> tuple[Part, Outcome]:
        """That module by itself, or else the innermost around it that fails."""
        part, fault = self._root, self._whole
        while part.module is not module:
            around = (child for child in parts.children(part, self._paths) if module in child.module.modules())
            failing = next((child for child in around if self._checks.of(child).is_like(fault)), None)
            if failing is None:
                break
            part, fault = failing, self._checks.of(failing)
        return part, fault

    def _failing_operators(self) -> Cause:
        part, fault, callers = self._root, self._whole, [self._root]
        for part, fault in submodules.descend(self._root, self._whole, self._checks, self._paths):
            callers.append(part)
            self._blame(self._paths[id(part.module)])
            self._record(part_detail=fault.detail)
        tapes = self._tapes(part)
        smallest, steps = self._fewest_steps(part, fault, tapes)
        if smallest:
            owners = list(dict.fromkeys(step.module for step in steps))
            self._blame(common_path(owners))
            if len(owners) > 1:
                listed = ", ".join(owner or self._root.name for owner in owners[:_MOST_NAMED])
                more = ", and more" if len(owners) > _MOST_NAMED else ""
                self._record(f"the fault shows only in the whole: it needs {listed}{more} together", only_in_whole=True)
        else:
            steps = self._untraceable_step(part, fault, tapes)
            if not steps and tapes and any(step.module != self._blamed for step in tapes[0].steps):
                self._record(
                    "the fault shows only in the whole of this module: no part fails alone", only_in_whole=True
                )
        self._name_place(part, fault, steps, callers)
        failing, its_fault = (smallest.part, smallest.fault) if smallest else (part, fault)
        self._record(part_detail=its_fault.detail, direction="backward" if its_fault.backward else "forward")
        cause = Cause(self._root, self._whole, self._modules, self._blamed, failing, its_fault, steps)
        cause.others = tapes[0].steps if tapes and not steps else []
        self._name_stage(cause)
        # A tape names a custom operator, but only the source defines it.
        needs_source = not smallest or "torch.ops." in smallest.program.code.replace("torch.ops.aten.", "")
        from_source = self._drafter.from_source(part, fault) if needs_source else None
        cause.scripted = [each for each in (from_source, smallest) if each]
        return cause

    def _name_stage(self, cause: Cause) -> None:
        rerun = self._checks.rerunner(cause.part, cause.fault)
        stage, evidence = self._backend.find_stage(cause.fault.stage, rerun)
        self._record(stage=stage, stage_evidence=evidence)
        operators = list(dict.fromkeys(step.operator for step in cause.steps or cause.others))
        cause.optimization = self._backend.find_optimization(stage, operators, rerun)
        cause.is_frozen = stage == FaultStage.CAPTURE
        self._record(optimization=cause.optimization and cause.optimization.name)

    def _tapes(self, part: Part) -> list[Tape]:
        try:
            return [tape.record(part, inputs, self._paths) for inputs in part.inputs]
        except Exception as error:
            traceback.print_exc()
            self._record(f"the module's operators could not be recorded: {describe(error, 200)}")
            return []

    def _fewest_steps(self, part: Part, fault: Outcome, tapes: list[Tape]) -> tuple[Failing | None, list[Step]]:
        """One input is the simplest reproducer. A fault of dynamic shapes needs them all, on the same steps."""
        choices = [[each] for each in (tapes[1:2] if fault.input != EXAMPLE else []) + tapes[:1]]
        if len(tapes) > 1 and not any(tape.first_difference(tapes[0], other) for other in tapes[1:]):
            choices.append(tapes)
        for number, choice in enumerate(choices):
            cutter = segments.Segments(part, choice, f"tape {number + 1}")

            def outcome(chosen: Sequence[int], cutter: segments.Segments = cutter) -> Outcome:
                def run() -> Outcome:
                    return self._checks.run(lambda: self._drafter.load(cutter.program(chosen), part).model)

                return self._checks.journal.ask(cutter.name(chosen), run)

            def fails(chosen: Sequence[int]) -> bool:
                return outcome(chosen).is_like(fault)

            if cutter.steps and fails(range(len(cutter.steps))):
                chosen = segments.shrink(len(cutter.steps), fails, cutter.can_start_at, cutter.can_leave_out)
                program = cutter.program(chosen)
                return Failing(program, self._drafter.load(program, part), outcome(chosen)), [
                    cutter.steps[i] for i in chosen
                ]
        return None, []

    def _untraceable_step(self, part: Part, fault: Outcome, tapes: list[Tape]) -> list[Step]:
        """Where the operators are right and the Python around them is not: the line that a tracer cannot follow."""
        if not tapes:
            return []
        if raising := [event for event in tapes[0].events if fault.raised_at and event.line == fault.raised_at]:
            return [next((event for event in raising if event.is_escape), raising[-1])]
        with suppress(Exception):  # A model's branch for export need not run in eager.
            with as_if_tracing(self._backend.base, compiles_when_called=self._backend.compiles_when_called):
                exporting = tape.record(part, part.inputs[0], self._paths)
            if step := tape.first_difference(tapes[0], exporting):
                self._record("the module takes another path when it is exported or compiled")
                return [step]
        if step := next(filter(None, (tape.first_difference(tapes[0], other) for other in tapes[1:])), None):
            self._record("what this line does depends on the input, and the back end kept what it did on the example")
            return [step]
        return tapes[0].steps if len(tapes[0].steps) == 1 else []

    def _name_place(self, part: Part, fault: Outcome, steps: list[Step], callers: list[Part]) -> None:
        working = [step for step in steps if not step.is_view] or steps
        operators = list(dict.fromkeys(step.operator for step in working))
        if len(operators) > _MOST_NAMED:
            operators = [operators[0], f"{len(working) - 2} more", operators[-1]]
        line = working[-1].line if working else fault.raised_at or _definition(part.module)
        if line and not frames.is_models(line[0]):
            line = self._calling_line(callers) or line
        self._record(operator=" + ".join(operators) or None)
        if line:
            self._record_line(line)

    def _calling_line(self, callers: list[Part]) -> frames.Line | None:
        """For a layer of torch's own, the model's line that calls it."""
        for caller in reversed(callers[:-1]):
            for recorded in self._tapes(caller)[:1]:
                for step in recorded.steps:
                    if step.module == self._blamed and step.line and frames.is_models(step.line[0]):
                        return step.line
        return None


def _place(parting: Parting) -> str:
    return f"{Path(parting.line[0]).name}:{parting.line[1]}"


def _definition(module: torch.nn.Module) -> frames.Line | None:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else None
