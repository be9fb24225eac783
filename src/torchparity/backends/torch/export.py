"""``torch.export``, saved to a ``.pt2`` file and loaded again."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torchparity.backends.base import BaseBackend
from torchparity.backends.diagnosis import FaultStage, Rerunner, Script
from torchparity.backends.protocol import Prepared, Request
from torchparity.calls.quantity import Kind
from torchparity.results.record import Stage

if TYPE_CHECKING:
    import torch

    from torchparity.backends.flat import FlatModel


class ExportedBackend(BaseBackend):
    """A back end whose first step is ``torch.export``."""

    strict: bool = False  # the argument of torch.export.export

    preload = ["torch.export._trace"]

    def load(self, flat: "FlatModel", program: "torch.export.ExportedProgram", request: Request) -> Prepared:
        """Convert the program, save it in the request's folder, and open it again."""
        raise NotImplementedError

    def _largest_sizes(self, request: Request) -> Mapping[str, Mapping[int, int]]:
        return request._largest_sizes if self.plans_memory else {}

    def prepare(self, request: Request) -> Prepared:
        flat = request.flatten()
        program = flat.exported(self._largest_sizes(request), strict=self.strict)
        limits = flat.size_limits(program)
        return replace(self.load(flat, program, request), size_limits=limits, frozen_lines=())

    def later_stage(self, failed_at: Stage, rerun: Rerunner) -> tuple[FaultStage, str]:
        """As ``find_stage``, for a fault that ``torch.export`` alone does not show."""
        raise NotImplementedError

    def find_stage(self, failed_at: Stage, rerun: Rerunner) -> tuple[FaultStage, str]:
        captured = rerun("captured only", Captured(base=self.base, strict=self.strict))
        if captured.same_fault:
            return FaultStage.CAPTURE, "it fails with torch.export alone"
        evidence = f"torch.export alone {captured.verdict}"
        if not isinstance(self, Export):
            decomposed = rerun("decomposed", Captured(base=self.base, strict=self.strict, decomposed=True))
            if decomposed.same_fault:
                evidence += "; it fails once the program is functionalized and decomposed"
                return FaultStage.AOT_AUTOGRAD, evidence
            evidence += f"; the decomposed program {decomposed.verdict}"
        stage, later = self.later_stage(failed_at, rerun)
        return stage, f"{evidence}; {later}"

    def export_source(self, request: Request) -> str:
        """The line of a reproducer that gives ``program``."""
        largest = self._largest_sizes(request)

        def dynamic(name: str, dim: int) -> str:
            return f"{dim}: torch.export.Dim.DYNAMIC" + (f"(max={largest[name][dim]})" if name in largest else "")

        dims = [
            [dynamic(name, dim) for dim in request.dynamic_axes.get(name, ())] for name in request._inputs.tensors()
        ]
        shapes = ", ".join("{" + ", ".join(each) + "}" for each in dims)
        options = (f", dynamic_shapes=[{shapes}]" if any(dims) else "") + (", strict=True" if self.strict else "")
        return f"program = torch.export.export(model, example{options})"


class Captured(ExportedBackend):
    """The exported program as it is in memory."""

    decomposed: bool = False

    side_effects = (Kind.ARGUMENT,)

    def load(self, flat: "FlatModel", program: "torch.export.ExportedProgram", request: Request) -> Prepared:
        module = (program.run_decompositions() if self.decomposed else program).module()
        return Prepared(flat.restore(flat.run_program(module)))


class Export(ExportedBackend):
    side_effects = (Kind.ARGUMENT,)  # Its buffers are copies, which the model never sees.

    def load(self, flat: "FlatModel", program: "torch.export.ExportedProgram", request: Request) -> Prepared:
        import torch

        torch.export.save(program, request.folder / "model.pt2")
        request._enter(Stage.SESSION)
        loaded = Reloadable(lambda: torch.export.load(request.folder / "model.pt2").module())
        return Prepared(flat.restore(flat.run_program(loaded)), reload=loaded.reload)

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

    def __init__(self, load: Callable[[], Callable[..., Any]]) -> None:
        self._load, self.function = load, load()

    def reload(self) -> None:
        self.function = self._load()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)
