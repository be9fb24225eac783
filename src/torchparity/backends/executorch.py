"""ExecuTorch: the exported program, lowered to a ``.pte`` file and run by ExecuTorch's own runtime."""

import importlib.util
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from torchparity.backends.diagnosis import FaultStage, Rerunner, Script, Unsupported
from torchparity.backends.protocol import Prepared, Request
from torchparity.backends.torch.export import ExportedBackend
from torchparity.backends.workaround import Change
from torchparity.common import private_api
from torchparity.common.errors import UsageError
from torchparity.models.case_options import CaseOptions
from torchparity.results.record import Compilation, Stage

if TYPE_CHECKING:
    import torch

    from torchparity.backends.flat import FlatModel

_PARTITIONER = "executorch.backends.xnnpack.partition.xnnpack_partitioner"
_BINDINGS = "executorch.extension.pybindings.portable_lib"
_MOST_NAMED = 4


class ExecuTorch(ExportedBackend):
    delegate: Literal["xnnpack", "none"] = "xnnpack"  # With "none", all runs on ExecuTorch's portable kernels.
    initialize_buffers: bool = False  # Store the first values of the buffers that the model writes to.

    plans_memory = True
    preload = [*ExportedBackend.preload, "executorch.exir", "executorch.runtime", _PARTITIONER]
    warm_up = [f"{__name__}:warm_up"]

    def validate_for(self, device_type: str) -> None:
        require_runtime(self.base, device_type)

    def check_case(self, options: CaseOptions, *, is_library_model: bool) -> None:
        if options.generate and is_library_model:
            raise UsageError(
                f"--generate cannot run on {self.base}, whose language models are rewritten around a cache of fixed "
                "size; leave it out to check one call of the model"
            )

    def lower(self, program: "torch.export.ExportedProgram") -> Any:
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
        from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
        from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

        partitioners = [XnnpackPartitioner()] if self.delegate == "xnnpack" else None
        passes = [InitializedMutableBufferPass([""])] if self.initialize_buffers else []
        try:
            edge = to_edge_transform_and_lower(program, partitioner=partitioners)
            return edge.to_executorch(ExecutorchBackendConfig(passes=passes))
        except Exception as error:
            if match := re.search(r"Operator torch\._ops\.([\w.]+) is not in Core ATen", str(error)):
                raise Unsupported(f"ExecuTorch cannot lower {match[1]}, which is no Core ATen operator") from None
            raise

    def load(self, flat: "FlatModel", program: "torch.export.ExportedProgram", request: Request) -> Prepared:
        lowered, path = self.lower(program), request.folder / "model.pte"
        with path.open("wb") as file:
            lowered.write_to_file(file)
        request._enter(Stage.SESSION)
        method = Method(path, request.threads, len(flat.output_names))
        final = lowered.exported_program()
        delegated, kept = _operators(final.graph_module)
        notes = [delegation(delegated, kept)] if self.delegate == "xnnpack" else []
        written = [name.removeprefix("flat.model.") for name in final.graph_signature.buffers_to_mutate.values()]
        unchecked = {}
        if written and not self.initialize_buffers:
            notes.append(
                f"ExecuTorch does not store the first values of buffers that the model writes to ({_some(written)}). "
                "They start as zeros here, and as anything on a device. To store them, lower with "
                "InitializedMutableBufferPass, and set initialize_buffers in the config"
            )
            reason = f"a start from other values than zeros was not checked for {_some(written)}"
            unchecked[reason] = "Lower with InitializedMutableBufferPass, and set initialize_buffers in the config."
        stats = {"operators": delegated + kept.total(), "delegated_operators": delegated}
        return Prepared(
            flat.restore(method),
            reload=method.reload,
            compilation=lambda: Compilation(seconds=0, stats=stats),
            notes=notes,
            unchecked=unchecked,
        )

    def later_stage(self, failed_at: Stage, rerun: Rerunner) -> tuple[FaultStage, str]:
        evidence, is_without_delegate = [], self.delegate == "none"
        if not is_without_delegate:
            portable = rerun("without the delegate", self.model_copy(update={"delegate": "none"}))
            if portable.is_right:
                return FaultStage.DELEGATE, "it is right on the portable kernels, and fails with XNNPACK"
            is_without_delegate = portable.same_fault
            evidence.append(f"without XNNPACK it {'fails too' if portable.same_fault else portable.verdict}")

        def found(stage: FaultStage, words: str) -> tuple[FaultStage, str]:
            return stage, "; ".join([*evidence, words])

        if failed_at == Stage.EXPORT:
            return found(FaultStage.LOWERING, "ExecuTorch cannot lower the program")
        edge = rerun("lowered, in PyTorch", _EdgeProgram(base=self.base, strict=self.strict))
        if edge.same_fault:
            return found(FaultStage.LOWERING, "the lowered program fails when PyTorch runs it")
        evidence.append(f"run by PyTorch, the lowered program {edge.verdict}")
        is_initialized = self.initialize_buffers or failed_at != Stage.COMPARE
        if not is_initialized and rerun("initialized", self.model_copy(update={"initialize_buffers": True})).is_right:
            return found(FaultStage.LOWERING, "it is right once the file stores the first values of its buffers")
        if is_without_delegate and edge.is_right:
            return found(FaultStage.RUNTIME_KERNEL, "it fails in ExecuTorch's runtime")
        return found(FaultStage.BACKEND, "so its stages cannot be told apart")

    def other_settings(self) -> list[Change]:
        changes = []
        if not self.initialize_buffers:
            config = 'exir.ExecutorchBackendConfig(passes=[InitializedMutableBufferPass([""])])'
            summary = "store the first values of the buffers that the model writes to"
            changes.append(Change(summary, [f"edge.to_executorch({config})"], {"initialize_buffers": True}))
        if self.delegate != "none":
            usage = ["edge = exir.to_edge_transform_and_lower(program)  # with no partitioner"]
            changes.append(Change("lower without XNNPACK", usage, {"delegate": "none"}, is_broad=True))
        return changes

    def scripts(self, request: Request, failed_at: Stage) -> list[Script]:
        imports = ["from executorch import exir", "from executorch.runtime import Runtime"]
        partitioner, config = "", ""
        if self.delegate == "xnnpack":
            imports.append(f"from {_PARTITIONER} import XnnpackPartitioner")
            partitioner = ", partitioner=[XnnpackPartitioner()]"
        if self.initialize_buffers:
            imports.append("from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass")
            config = 'exir.ExecutorchBackendConfig(passes=[InitializedMutableBufferPass([""])])'
        source = f"""
            {self.export_source(request)}
            count = program.call_spec.out_spec.num_leaves
            lowered = exir.to_edge_transform_and_lower(program{partitioner}).to_executorch({config})
            loaded = Runtime.get().load_program(lowered.buffer)
            return lambda *inputs: loaded.load_method("forward").execute([x.contiguous() for x in inputs])[-count:]
        """
        return [Script.of(source, imports=imports)]


class _EdgeProgram(ExportedBackend):
    """The program in ExecuTorch's Edge dialect, on PyTorch's kernels."""

    plans_memory = True

    def load(self, flat: "FlatModel", program: "torch.export.ExportedProgram", request: Request) -> Prepared:
        from executorch.exir import to_edge_transform_and_lower

        module = to_edge_transform_and_lower(program).exported_program().module()
        return Prepared(flat.restore(flat.run_program(module)))


class Method:
    """A method of a ``.pte`` file, as a function of its inputs in their order."""

    def __init__(
        self, path: Path, threads: int, outputs: int, name: str = "forward", weights: Path | None = None
    ) -> None:
        self._path, self._outputs, self._name, self._weights = path, outputs, name, weights
        if private_api.get(f"{_BINDINGS}:_threadpool_get_thread_count")() != threads:
            private_api.get(f"{_BINDINGS}:_unsafe_reset_threadpool")(threads)
        self.reload()

    def reload(self) -> None:
        from executorch.runtime import Runtime

        self._program = Runtime.get().load_program(self._path, data_path=self._weights)
        try:
            self._method = self._program.load_method(self._name)
        except RuntimeError as error:
            if missing := sorted(set(re.findall(r"Missing operator: \[\d+\] ([\w:.]*\w)", str(error)))):
                raise Unsupported(f"ExecuTorch has no kernel for {', '.join(missing)}") from None
            raise

    def __call__(self, *inputs: Any) -> list[Any]:
        import torch

        # The Python runtime copies a dense tensor into the layout that the file has, and refuses any other.
        given = [value.detach().contiguous() if isinstance(value, torch.Tensor) else value for value in inputs]
        try:
            results = self._method.execute(given)
        except RuntimeError:
            self.reload()  # A method that has stopped halfway takes no further call.
            raise
        return list(results[len(results) - self._outputs :])  # The inputs that it has written to come first.


def require_runtime(name: str, device_type: str) -> None:
    if importlib.util.find_spec("executorch") is None:
        raise UsageError(
            f"{name} needs the package executorch, which is not installed; it comes with the extra `executorch`, as in "
            "pip install '.[executorch]' in torchparity's checkout. It pins a release of torch, so use an environment "
            "of its own"
        )
    if device_type != "cpu":
        raise UsageError(f"{name} runs on cpu, not on {device_type}")


def delegation(delegated: int, kept: Counter[str]) -> str:
    """How much of a graph XNNPACK runs. ``kept`` are the other operators.

    Example:
        >>> delegation(6, Counter(sort=2))
        'XNNPACK runs 6 of 8 operators (75%); the portable kernels run 2 sort'
    """
    total = delegated + kept.total()
    words = f"XNNPACK runs {delegated} of {total} operators ({100 * delegated // max(total, 1)}%)"
    others = _some(f"{count} {name}" for name, count in kept.most_common())
    return f"{words}; the portable kernels run {others}" if kept else words


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:_MOST_NAMED]) + (", and more" if len(listed) > _MOST_NAMED else "")


def _operators(module: "torch.fx.GraphModule") -> tuple[int, Counter[str]]:
    """How many operators the delegates have taken, and the names of the rest. Branches and loops count too."""
    import torch
    from executorch.exir.lowered_backend_module import LoweredBackendModule

    delegated, kept = 0, Counter[str]()
    for part in module.modules():
        if isinstance(part, LoweredBackendModule):
            delegated += len(_names(part.original_module.graph))
        elif isinstance(part, torch.fx.GraphModule):
            kept.update(_names(part.graph))
    return delegated, kept


def _names(graph: "torch.fx.Graph") -> Sequence[str]:
    """Calls of delegates, allocations, and arithmetic on sizes have no schema, and are no operators."""
    schemas = (getattr(node.target, "_schema", None) for node in graph.nodes if node.op == "call_function")
    return [schema.name.rpartition("::")[2] for schema in schemas if schema]


def warm_up() -> None:
    """The first lowering in a process takes five seconds more than a later one."""
    import torch

    from torchparity.hardware import devices

    if not devices.has_accelerators():
        ExecuTorch(base="executorch").lower(torch.export.export(torch.nn.ReLU(), (torch.ones(2),)))
