"""A ``.pt2`` file that already exists, matched to the PyTorch model: an exported program or an AOTInductor package."""

import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from torchparity.backends.existing import FileBackend, FreeDim, FreeDims, positional_arguments, serve
from torchparity.backends.protocol import Prepared, Request
from torchparity.backends.torch import pt2_sizes
from torchparity.backends.torch.aot_inductor import ExistingPackage, in_layout
from torchparity.backends.torch.export import Export, Reloadable
from torchparity.calls.quantity import OUTPUT, Kind
from torchparity.common import private_api
from torchparity.common.errors import UsageError
from torchparity.results.record import Stage

if TYPE_CHECKING:
    import torch

    from torchparity.models.loaded import LoadedModel

# How a program or a package refuses its inputs. Any other error at a size that it declares is a failure.
_REFUSAL = re.compile(
    r"Guard failed|Runtime assertion failed|Expected input at"
    r"|input_handles\[|Error in op: input\b|Expected .* to be True"
)


@dataclass(frozen=True)
class _Program:
    function: Callable[..., Any]
    args: Sequence[Any]  # nested as they were at export, with each value's number in its place
    keywords: Mapping[str, Any]
    names: Sequence[str]  # of all its inputs, as far as the file has them
    exported: "torch.export.ExportedProgram | None"  # None for an AOTInductor package

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class Pt2File(FileBackend):
    flag = "pt2"
    side_effects = (Kind.ARGUMENT,)

    def validate_for(self, device_type: str) -> None:
        super().validate_for(device_type)
        if not zipfile.is_zipfile(self.path):
            raise UsageError(f"{self.file} is not a file of torch.export.save or of aoti_compile_and_package")

    def _is_compiled(self) -> bool:
        with zipfile.ZipFile(self.path) as archive:
            return any("/data/aotinductor/" in f"/{name}" for name in archive.namelist())

    def cannot_explain(self) -> str:
        if self._is_compiled():
            return "the values inside an AOTInductor package cannot be read; explain --backend aot-inductor"
        return ""

    def exported_again(self) -> Export:
        return Export(base="export", precision=self.precision, tolerance=self.tolerance)

    def function(self, program: "torch.export.ExportedProgram") -> Callable[..., Any]:
        return program.module()

    def _open(self, device: "torch.device") -> _Program:
        import torch

        function: Callable[..., Any]
        if self._is_compiled():
            function, program, names = ExistingPackage(self.path, device), None, ()
            spec = private_api.get("torch.utils._pytree:treespec_loads")(function.checking.loader.get_call_spec()[0])
        else:
            program = torch.export.load(self.path)
            function, spec = self.function(program), program.call_spec.in_spec
            names = program.graph_signature.user_inputs
        args, kwargs = spec.unflatten(range(spec.num_leaves))
        return _Program(function, args, kwargs, [*kwargs, *map(str, names)], program)

    def input_names(self) -> Sequence[str]:
        import torch

        with suppress(Exception):  # The same error then ends the case, at the right stage.
            return self._open(torch.device("cpu")).names
        return ()

    def _shapes(self, program: _Program) -> dict[str, pt2_sizes.Shape]:
        if program.exported:
            return pt2_sizes.of_program(program.exported)
        # A package has no names for what it takes by position. A text model's first argument is its tokens.
        names = {0: "input_ids"} if program.args else {n: key for key, n in program.keywords.items() if type(n) is int}
        return {names.get(index, str(index)): shape for index, shape in enumerate(pt2_sizes.of_package(self.path))}

    def input_ranges(self) -> Mapping[str, pt2_sizes.Shape]:
        import torch

        with suppress(Exception):  # The same error then ends the case, at the right stage.
            return self._shapes(self._open(torch.device("cpu")))
        return {}

    def free_dims(self, loaded: "LoadedModel") -> FreeDims:
        from torchparity.backends.flat import identifiers
        from torchparity.models import tree

        tensors = loaded.example.tensors()
        flat_names = dict(zip(identifiers(tensors), tensors, strict=True))  # as the back end `export` writes them
        try:
            program = self._open(loaded.device)
            names = positional_arguments(
                loaded.module, loaded.example, len(program.args), list(program.keywords), list(flat_names)
            )
        except Exception:  # The same error then ends the case, at the right stage.
            return {}
        numbers: dict[str, int] = {}
        for name, nested in [*zip(names, program.args, strict=True), *program.keywords.items()]:
            numbers |= {flat_names.get(path, path): number for path, number in tree.leaves(nested, name).items()}
        paths = sorted(numbers.keys() & tensors.keys(), key=numbers.__getitem__)
        return {
            path: {dim: size for dim, size in enumerate(shape) if isinstance(size, FreeDim)}
            for path, shape in zip(paths, self._shapes(program).values(), strict=False)
        }

    def prepare(self, request: Request) -> Prepared:
        import torch

        from torchparity.backends.flat import identifiers
        from torchparity.models import tree

        flat, example = request.flatten(), request._inputs
        request._enter(Stage.SESSION)
        program = Reloadable(lambda: self._open(request.device))
        signature = program.function
        assert isinstance(signature, _Program)
        positional = positional_arguments(
            request.module, example, len(signature.args), list(signature.keywords), flat.input_names
        )

        def outputs_of(*tensors: torch.Tensor) -> dict[str, Any]:
            given = flat.arguments(tensors).by_name() | dict(zip(flat.input_names, tensors, strict=True))
            output = program(*(given[name] for name in positional), **{key: given[key] for key in signature.keywords})
            leaves = tree.leaves(output, OUTPUT).items()
            values = {path: leaf for path, leaf in leaves if isinstance(leaf, torch.Tensor | bool | int | float)}
            names = identifiers([*flat.input_names, *(path.removeprefix(f"{OUTPUT}.") for path in values)])
            return dict(zip(names[len(tensors) :], values.values(), strict=True))

        taken = {
            path
            for name in (*positional, *signature.keywords)
            for path in tree.leaves(example.by_name().get(name), name)
        }
        unused = [
            name
            for path, name in zip(example.tensors(), flat.input_names, strict=True)
            if path not in taken and name not in signature.keywords
        ]
        run, notes = in_layout(outputs_of, flat.inputs) if signature.exported is None else (outputs_of, [])
        try:
            prepared = serve(request, flat, run, unused)
        except RuntimeError:
            _refuse_other_floats(signature, flat.inputs)
            raise
        program.reload()  # The example has run once, and may have changed its buffers.
        notes += prepared.notes
        prepared = replace(prepared, is_refusal=lambda message: bool(_REFUSAL.search(message)))
        return replace(prepared, notes=notes, reload=program.reload, files=[self.path], frozen_lines=())


def _refuse_other_floats(program: _Program, inputs: Sequence["torch.Tensor"]) -> None:
    """A program does not check the dtypes of its inputs, so the error comes from some operator inside it."""
    import torch

    nodes = program.exported.graph.find_nodes(op="placeholder") if program.exported else []
    taken = [node.meta.get("val") for node in nodes if node.name in program.names]
    theirs, ours = (
        {str(each.dtype).removeprefix("torch.") for each in side if torch.is_tensor(each) and each.is_floating_point()}
        for side in (taken, inputs)
    )
    if len(theirs) == len(ours) == 1 and theirs != ours:
        kind = theirs.pop()
        advice = f"check it with --dtype {kind}" if "16" in kind else f"let the target build the model in {kind}"
        raise UsageError(f"the file takes its inputs as {kind}, but the model as {ours.pop()}; {advice}")
