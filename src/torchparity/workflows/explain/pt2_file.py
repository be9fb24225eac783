"""``explain`` for a file of ``torch.export.save``: where its program first parts from eager, and why."""

import ast
import linecache
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchparity.backends.torch.pt2_file import Pt2File
from torchparity.calls import saved, state
from torchparity.calls.flow import tensors_in
from torchparity.calls.quantity import OUTPUT, Kind
from torchparity.calls.trial import EXAMPLE
from torchparity.check.outcome import Outcome
from torchparity.common.errors import describe
from torchparity.comparisons.reference.tolerance import margin
from torchparity.models import tree
from torchparity.models.inputs import Calls
from torchparity.results.failure import CaseFailed
from torchparity.results.record import Stage, Status
from torchparity.workflows.explain.onnx_file.existing import failing_inputs
from torchparity.workflows.explain.onnx_file.repairs import Repairs
from torchparity.workflows.explain.pt2_values import (
    EagerRecorder,
    Frame,
    Operation,
    ProgramRecorder,
    Trace,
    align_stacks,
    endings,
    first_apart,
    is_inside,
)

_MOST_NAMED = 3


class _Edited(Pt2File):
    function_of: Callable[[Any], Callable[..., Any]]

    def function(self, program: torch.export.ExportedProgram) -> Callable[..., Any]:
        return self.function_of(program)


def explain(repairs: Repairs, whole: Outcome) -> None:
    backend = repairs.checks.backend
    assert isinstance(backend, Pt2File)
    if not whole.is_fault:
        return
    if whole.status in (Status.CRASH, Status.TIMEOUT) or whole.stage in (Stage.EXPORT, Stage.SESSION):
        repairs.record("the program could not be loaded or gave no answer, so there are no values to compare")
    elif repairs.reference.loaded.generation:
        repairs.record("a program that generates cannot be looked into; explain one step of it, without --generate")
    else:
        _Comparison(repairs, backend, whole).run()
    outcome = repairs.checks.journal.ask("a new export", lambda: repairs.check(backend.exported_again()))
    if outcome.status == Status.PASS:
        repairs.record(
            advice="Export the model again, with the target's example and dynamic axes. A new program passes this "
            "check, as `--backend export` in place of `--pt2` shows."
        )
    else:
        repairs.note_failure("export the model again", outcome)


class _Comparison:
    def __init__(self, repairs: Repairs, backend: Pt2File, whole: Outcome) -> None:
        self._repairs, self._backend, self._whole, self._record = repairs, backend, whole, repairs.record
        self._model = repairs.reference.loaded.module
        self._recorders: list[ProgramRecorder] = []

    def _edited(self, function_of: Callable[[Any], Callable[..., Any]]) -> _Edited:
        return _Edited(**dict(self._backend), function_of=function_of)

    def run(self) -> None:
        calls = self._failing_calls()
        eager, eager_last = self._run_eager(calls)
        error = self._run_program(calls)
        if not self._recorders:
            return
        program = self._recorders[-1]
        if error and not program.raised:
            self._record(f"the program could not be run node by node: {error}")
            return
        align_stacks(eager, program.trace)
        precision = self._repairs.reference.loaded.precision
        noise = margin(precision) ** 2 * torch.finfo(precision).eps
        if self._whole.wrong:  # The check has found a difference, however small.
            distances = [program.trace.distance(each.value) for each in eager_last]
            noise = min(noise, max(distances, default=0) / 4) or noise
        theirs = first_apart(program.trace.operations[-1:] if program.raised else program.last, eager, noise)
        ours = first_apart(eager_last, program.trace, noise)
        # Libraries build their masks in another way for an export, so those count only if nothing else has parted.
        if any(not each.may_be_a_mask and set(each.after).isdisjoint(ours) for each in ours):
            ours, theirs = ([each for each in side if not each.may_be_a_mask] for side in (ours, theirs))
        if program.raised and not theirs:
            self._blame(program.raised, f"it raises {error}")
        elif ours or theirs:
            self._explain_parting(_first_working(ours), _first_working(theirs), eager, program.trace)
            for name in program.unread_inputs():
                self._record(f"the program never reads its input {name}, as when an example passes one tensor twice")
        elif self._whole.status == Status.FAIL_TO_RUN:
            self._record("only the program's guard refuses this input: its graph would give the right answer")
        else:
            self._record("every result of eager is in the program too, so look at the order and types of its outputs")

    def _failing_calls(self) -> Calls:
        reference, whole = self._repairs.reference, self._whole
        known = [trial.calls for trial in reference.trials if trial.name == (whole.input or EXAMPLE)]
        if whole.saved_input:
            calls = saved.load(Path(whole.saved_input), reference.loaded)[1]
        else:
            calls = known[0] if known else Calls.single(failing_inputs(reference, whole))
        return replace(calls, inputs=calls.inputs[: whole.wrong.call]) if whole.wrong else calls

    def _run_eager(self, calls: Calls) -> tuple[Trace, list[Operation]]:
        """Of the last call, with the operations that made what is wrong."""
        wrong, runs = self._whole.wrong, list[tuple[Trace, list[Operation]]]()

        def recorded(*args: Any, **kwargs: Any) -> Any:
            with EagerRecorder(self._model) as recorder:
                output = self._model(*args, **kwargs)
            leaves = tree.leaves(output, OUTPUT)
            if wrong and wrong.kind == Kind.OUTPUT and wrong.path in leaves:
                tensors = [leaves[wrong.path]]
            else:
                tensors = [*leaves.values(), *tree.leaves((args, kwargs), "").values()]
            runs[:] = [(recorder.trace, recorder.trace.makers(tensors_in(tensors)))]
            return output

        self._repairs.reference.observe(recorded, calls)
        return runs[0]

    def _run_program(self, calls: Calls) -> str:
        """Returns its error, if it raises one."""

        def recorded(program: torch.export.ExportedProgram) -> ProgramRecorder:
            self._recorders[:] = [ProgramRecorder(program, self._model)]
            return self._recorders[0]

        try:
            self._repairs.reference.observe(self._repairs.prepared(self._edited(recorded)).call, calls)
        except Exception as error:
            return error.detail if isinstance(error, CaseFailed) else describe(error, 200)
        return ""

    def _explain_parting(self, mine: Operation | None, other: Operation | None, eager: Trace, program: Trace) -> None:
        """``mine`` and ``other`` are the first operations of eager and of the program whose results differ."""
        if mine and other and mine.is_at(other):
            self._blame_result(replace(mine, operator=other.operator), mine, other)
            return
        only_mine = _first_missing(mine, program, eager) if mine and program.lines() else None
        only_other = _first_missing(other, eager, eager) if other else None
        if other and only_other and _has_changed(only_other):
            self._blame(mine or other, f"the program was exported from other source, which had: {only_other.text}")
            return
        for operation, frame, without, who in (
            (mine, only_mine, program, "eager runs {}, and the program does not"),
            (other, only_other, eager, "the program runs {}, and eager does not"),
        ):
            branch = _branch(frame, without.lines(frame.owner)) if frame else None
            if operation and frame and branch:
                detail = who.format(f"line {frame.number} ({frame.text})")
                frozen = replace(operation, module=frame.owner, stack=[branch])
                self._blame(frozen, f"the program keeps the branch that its export took: {detail}")
                return
        is_programs = other and not only_mine and (only_other or program.repeats(other))
        blamed = other if is_programs else mine or other
        assert blamed
        self._blame_result(blamed, mine, other)

    def _blame_result(self, blamed: Operation, mine: Operation | None, other: Operation | None) -> None:
        said = [f"{who} calls {each.call}" for who, each in (("eager", mine), ("the program", other)) if each]
        self._blame(blamed, f"the results first differ here: {', and '.join(said)}")
        self._compare_weights(blamed.module)

    def _blame(self, operation: Operation, detail: str) -> None:
        kind = type(self._model.get_submodule(operation.module)).__name__
        self._record(module=operation.module, module_class=kind, operator=operation.operator, part_detail=detail)
        for frame in operation.stack[-1:]:
            self._record(source=f"{Path(frame.file).absolute()}:{frame.number}", source_text=frame.text)

    def _compare_weights(self, module: str) -> None:
        differing = list(_other_weights(torch.export.load(self._backend.path), self._model))
        own = [name for name in differing if name.rpartition(".")[0] == module]
        own = own or [name for name in differing if is_inside(name, module)]
        if not own:
            return
        self._record(part_detail=f"the program has other values than the model in {_listed(own)}")

        def put_right(program: torch.export.ExportedProgram) -> Callable[..., Any]:
            for name, (theirs, ours) in _other_weights(program, self._model).items():
                if name in own:
                    theirs.data = ours.detach().to(theirs, copy=True)
            return program.module()

        checks = self._repairs.checks
        outcome = checks.journal.ask(
            "the program with those weights", lambda: checks.run(lambda: self._repairs.model, self._edited(put_right))
        )
        others = [name for name in differing if name not in own]
        note = f"it also has other values in {_listed(others)}" if others else ""
        self._record(note, confirmed=outcome.is_right)


def _other_weights(program: torch.export.ExportedProgram, model: nn.Module) -> dict[str, tuple[Tensor, Tensor]]:
    """By the model's name: the program's tensor, and the model's."""
    known: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    known |= dict(model.named_buffers(remove_duplicate=False))
    for path, module in model.named_modules():
        known |= {f"{path}.{name}".lstrip("."): each for name, each in vars(module).items() if torch.is_tensor(each)}
    found = {}
    for path, theirs in (program.state_dict | program.constants).items():
        name = next(endings(path, known), None)
        if name and isinstance(theirs, Tensor) and not state.identical(theirs, known[name].to(theirs)):
            found[name] = theirs, known[name]
    return found


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def _first_working(apart: list[Operation]) -> Operation | None:
    """Of those at the first one's line, one that is no view."""
    working = (each for each in apart if each.is_at(apart[0]) and not each.is_view)
    return next(working, apart[0] if apart else None)


def _first_missing(operation: Operation, other: Trace, eager: Trace) -> Frame | None:
    """Its outermost line that the other side has never run in the same module."""
    owned = (frame._replace(owner=_owner(frame, operation.module, eager)) for frame in operation.stack)
    return next((frame for frame in owned if frame.key not in other.lines(frame.owner)), None)


def _has_changed(frame: Frame) -> bool:
    lines = [line.strip() for line in linecache.getlines(frame.file)]
    return bool(lines and frame.text) and frame.text not in lines


def _owner(frame: Frame, inner: str, eager: Trace) -> str:
    """The module that runs this function, on the way to the module ``inner``."""
    alike = (each for operation in eager.operations for each in operation.stack if each.key[:2] == frame.key[:2])
    owners = (each.owner for each in alike if is_inside(inner, each.owner))
    return frame.owner or max(owners, key=len, default=inner)


def _branch(frame: Frame, others: Collection[tuple[str, ...]]) -> Frame | None:
    """The `if` that decides whether a line runs, given the lines that the other side has run."""
    lines = linecache.getlines(frame.file)

    def at(number: int) -> Frame:
        return frame._replace(number=number, text=lines[number - 1].strip())

    def numbers(body: Sequence[ast.stmt]) -> range:
        return range(body[0].lineno, (body[-1].end_lineno or 0) + 1) if body else range(0)

    if frame.number > len(lines) or at(frame.number) != frame:
        return None
    functions = (node for node in ast.walk(ast.parse("".join(lines))) if isinstance(node, ast.FunctionDef))
    around = [node for node in functions if frame.number in numbers(node.body)][-1:]
    tests = [node for function in around for node in ast.walk(function) if isinstance(node, ast.If)]
    for test in tests:
        for arm in map(numbers, (test.body, test.orelse)):
            if frame.number in arm and not any(at(number).key in others for number in arm):
                return at(test.lineno)
    leaving = (test for test in tests if isinstance(test.body[-1], ast.Return | ast.Continue | ast.Break))
    earlier = [test.lineno for test in leaving if test.lineno < frame.number]
    return at(max(earlier)) if earlier else None
