"""``torch.export``, saved to a ``.pt2`` file and loaded again."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchparity.backends.base import BaseBackend, Rerunner
from torchparity.backends.diagnosis import FaultStage, Script
from torchparity.backends.protocol import Prepared, Request
from torchparity.calls.quantity import Kind
from torchparity.results.record import Stage


class ExportedBackend(BaseBackend):
    """A back end whose first step is ``torch.export``."""

    strict: bool = False  # the argument of torch.export.export

    follows_decisions = True
    preload = ["torch.export._trace"]
    tracing_checks = ("torch.compiler.is_compiling", "torch.compiler.is_exporting")

    def later_stage(self, failed_at: Stage, rerun: Rerunner) -> tuple[FaultStage, str]:
        """As ``find_stage``, for a fault that ``torch.export`` alone does not show."""
        raise NotImplementedError

    def find_stage(self, failed_at: Stage, rerun: Rerunner) -> tuple[FaultStage, str]:
        captured = rerun("captured only", Captured(base=self.base, strict=self.strict))
        if captured.same_fault:
            return FaultStage.CAPTURE, "it fails with torch.export alone"
        stage, evidence = self.later_stage(failed_at, rerun)
        return stage, f"torch.export alone {captured.verdict}; {evidence}"

    def export_source(self, request: Request) -> str:
        """The line of a reproducer that gives ``program``."""
        dims = [request.dynamic_axes.get(name, ()) for name in request._inputs.tensors()]
        shapes = ", ".join("{" + ", ".join(f"{dim}: torch.export.Dim.DYNAMIC" for dim in each) + "}" for each in dims)
        options = (f", dynamic_shapes=[{shapes}]" if any(dims) else "") + (", strict=True" if self.strict else "")
        return f"program = torch.export.export(model, example{options})"


class Captured(ExportedBackend):
    """The exported program as it is in memory."""

    decomposed: bool = False

    side_effects = (Kind.ARGUMENT,)

    def prepare(self, request: Request) -> Callable[..., Any]:
        flat = request.flatten()
        program = flat.exported(strict=self.strict)
        return flat.restore(flat.run_program((program.run_decompositions() if self.decomposed else program).module()))


class Export(ExportedBackend):
    side_effects = (Kind.ARGUMENT,)  # Its buffers are copies, which the model never sees.
    uses_torch_threads = True

    def prepare(self, request: Request) -> Prepared:
        import torch

        flat, path = request.flatten(), request.folder / "model.pt2"
        torch.export.save(exported := flat.exported(strict=self.strict), path)
        request._enter(Stage.SESSION)
        program = Reloadable(path, lambda path: torch.export.load(path).module())
        call, limits = flat.restore(flat.run_program(program)), flat.size_limits(exported)
        return Prepared(call, reset=program.reload, reloads=True, files=[path], size_limits=limits)

    def later_stage(self, failed_at: Stage, rerun: Rerunner) -> tuple[FaultStage, str]:
        return FaultStage.SERIALIZATION, "it fails once the program is saved and loaded again"

    def scripts(self, request: Request, failed_at: Stage) -> list[Script]:
        source = f"""
            {self.export_source(request)}
            torch.export.save(program, folder / "model.pt2")
            return torch.export.load(folder / "model.pt2").module()
        """
        return [Script.of(source)]


class Reloadable:
    """A function that is loaded from a file. Loading it again returns its buffers to their saved values."""

    def __init__(self, path: Path, load: Callable[[Path], Callable[..., Any]]) -> None:
        self._path, self._load = path, load
        self.function = load(path)

    def reload(self) -> None:
        self.function = self._load(self._path)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)
