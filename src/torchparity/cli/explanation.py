"""Printing what ``explain`` has found: the cause as soon as it is known, and the rest at the end."""

from pathlib import Path

from torchparity.backends.registry import FILE_FLAGS
from torchparity.common.files import near
from torchparity.report.terminal import say, table
from torchparity.results.record import Case
from torchparity.workflows.explain.record import EXCLUSIONS, FILE, Explanation

_SHOWN_LAYERS = 10
_STAGES = {
    "capture": "capture of the model",
    "serialization": "saving and loading the exported program",
    "translation": "translation to the back end's operators",
    "exporter_optimizer": "the exporter's optimizer",
    "runtime_optimizer": "ONNX Runtime's graph optimizations",
    "runtime_kernel": "a kernel of the runtime",
    "half_precision": "rounding to half precision",
    "aot_autograd": "AOTAutograd",
    "backend": "the back end itself",
}
_BY_HAND = "Rewrite that part by hand, and compare your rewrite with the original through check --candidate"
_Lines = list[tuple[str, object]]


class Printer:
    def __init__(self, case: Case, folder: Path) -> None:
        self._case, self._folder = case, folder
        self._shown: set[tuple[str, object]] = set()
        self.has_cause = False

    def show_cause(self, found: Explanation) -> None:
        if self.has_cause or found.stage or found.layers:
            self._begin(found)
            self._print(self._cause(found))

    def show(self, found: Explanation) -> None:
        if found.status == "pass" and not found.layers:
            say(f"pass: {found.case_id} agrees with eager, so there is nothing to explain", "green")
            return
        self._begin(found)
        if found.complete and found.module is None and not found.notes:
            say("The back end was not found at fault, so there is nothing to locate.")
        self._print([*self._cause(found), *self._results(found), *self._workaround(found)])
        self._print([("details", str(self._folder / FILE))])

    def _begin(self, found: Explanation) -> None:
        if self.has_cause:
            return
        self.has_cause = True
        style = "green" if found.status == "pass" else "bold red"
        say(f"{found.status}: {found.detail or 'it meets the requirements'}", style)
        rows = [
            (
                each.module or "the model itself",
                each.module_class,
                each.bits,
                f"{each.error:.2%}",
                each.explained and f"{each.explained:.2%}",
            )
            for each in found.layers[:_SHOWN_LAYERS]
        ]
        if rows:
            table(["module", "class", "bits", "its own error", "rounding explains"], rows, left=2)

    def _print(self, lines: _Lines) -> None:
        for label, text in lines:
            if text and (label, text) not in self._shown:
                self._shown.add((label, text))
                say(f"  {label + ':' * bool(label):<13} {text}")

    def _cause(self, found: Explanation) -> _Lines:
        stage = _STAGES.get(found.stage or "", found.stage)
        direction = f", {found.direction}" if self._case.mode == "training" else ""
        return [
            ("step", found.step),
            ("module", found.module is not None and f"{found.module or 'the model itself'} ({found.module_class})"),
            ("candidate", found.candidate_module),
            ("operator", found.operator),
            ("source", found.source and f"{near(Path(found.source))}: {found.source_text}"),
            (
                "by itself" if found.stage or not found.direction else "there",
                found.part_detail != found.detail and found.part_detail,
            ),
            ("stage", stage and f"{stage}{direction}: {found.stage_evidence}"),
            ("optimization", found.optimization),
        ]

    def _results(self, found: Explanation) -> _Lines:
        needs = f" (needs {', '.join(found.reproducer_needs)})" if found.reproducer_needs else ""
        excluded = f"the nodes to leave unquantised ({len(found.nodes_to_exclude)}) are in {self._folder / EXCLUSIONS}"
        is_open = found.complete and found.stage and found.confirmed is None and not found.workaround
        return [
            ("in ONNX", ", ".join(found.onnx_operators[:8])),
            ("confirmed", found.confirmed and "with that part alone put right, the rest of the model is right"),
            ("confirmed", is_open and "no, since that part cannot be put right alone. There may be further causes"),
            *(("note", note) for note in found.notes),
            ("reproducer", found.reproducer and near(Path(found.reproducer)) + needs),
            ("exclude", found.nodes_to_exclude and excluded),
        ]

    def _workaround(self, found: Explanation) -> _Lines:
        workaround = found.workaround
        if workaround is None:
            has_failed = found.complete and found.status != "pass" and (found.stage or found.tried or found.advice)
            is_of_a_file = self._case.backend in FILE_FLAGS.values() or found.stage == "half_precision"
            return [
                *(("tried", each) for each in found.tried),
                ("advice", found.advice),
                ("workaround", has_failed and ("none was found" if is_of_a_file else f"none was found. {_BY_HAND}")),
            ]
        return [
            ("workaround", workaround.summary),
            *(("", f"    {line}") for line in workaround.usage),
            ("cost", workaround.cost.in_words()),
            ("file", near(Path(workaround.file))),
            ("passes", workaround.command),
        ]
