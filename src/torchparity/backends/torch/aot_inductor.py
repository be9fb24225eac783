"""An AOTInductor package: the exported program, compiled ahead of time into a ``.pt2`` file."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

from torchparity.backends.diagnosis import FaultStage, Optimization, Rerunner, Script, keywords
from torchparity.backends.protocol import Prepared, Request
from torchparity.backends.torch import optimizations
from torchparity.backends.torch.compiled import require_compiler
from torchparity.backends.torch.export import ExportedBackend, Reloadable
from torchparity.calls.quantity import Kind
from torchparity.common import private_api
from torchparity.results.record import Stage

if TYPE_CHECKING:
    import torch

    from torchparity.backends.flat import FlatModel

# Without it, a package that is given other shapes or strides than it was built for reads memory out of bounds.
_CHECK_INPUTS = "AOTI_RUNTIME_CHECK_INPUTS"
# That check takes 2 for the least size of every dynamic dimension, though a package without it is run at size 1 too.
_REFUSAL_OF_ONE = "expected it to be >= 2, but got: 1"
_STRIDES = (
    "an AOTInductor package misreads an input with other strides than its example's, such as a transposed, sliced or "
    "channels-last tensor. The check copied each input into the example's layout, and your caller must do so too"
)


class AotInductor(ExportedBackend):
    options: dict[str, Any] = {}  # inductor's config

    is_compiler = True
    side_effects = (Kind.ARGUMENT,)
    preload = [*ExportedBackend.preload, "torch._inductor.compile_fx"]

    def _config(self, request: Request) -> dict[str, Any]:
        config = {"freezing": True} if request._options.freezing else {}
        if request.dynamic_axes:
            config["aot_inductor.check_lowerbound"] = False
        return config | self.options

    def preflight(self, device: "torch.device") -> None:
        for device_type in {"cpu", device.type}:  # A package's wrapper is C++ on any device.
            require_compiler(self.base, device_type)

    def prepare(self, request: Request) -> Prepared:
        example = request._inputs.map(lambda _, tensor: tensor.clone())  # A clone has no gaps between elements.
        return super().prepare(replace(request, args=example.args, kwargs=example.kwargs))

    def load(self, flat: "FlatModel", program: "torch.export.ExportedProgram", request: Request) -> Prepared:
        import torch

        path, build = request.folder / "model.pt2", private_api.get("torch._inductor:aoti_compile_and_package")
        request._enter(Stage.COMPILE)
        with torch.no_grad():
            build(program, package_path=str(path), inductor_configs=self._config(request))
        request._enter(Stage.SESSION)
        package = Reloadable(lambda: load_package(path, request.device))
        run, notes = in_layout(flat.run_program(package), flat.inputs)
        return Prepared(flat.restore(run), reload=package.reload, notes=notes)

    def later_stage(self, failed_at: Stage, rerun: Rerunner) -> tuple[FaultStage, str]:
        return FaultStage.INDUCTOR, "it fails once inductor compiles it"

    def find_optimization(self, stage: FaultStage, operators: Sequence[str], rerun: Rerunner) -> Optimization | None:
        usage = "torch._inductor.aoti_compile_and_package(program, inductor_configs={})".format
        return optimizations.of_inductor(operators, usage, rerun) if stage == FaultStage.INDUCTOR else None

    def scripts(self, request: Request, failed_at: Stage) -> list[Script]:
        config = keywords({"inductor_configs": self._config(request)})
        source = f"""
            {self.export_source(request)}
            path = torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "model.pt2"){config})
            return torch._inductor.aoti_load_package(path)
        """
        return [
            Script.of(
                source,
                imports=["import os", "import torch._inductor"],
                settings=[f'os.environ["{_CHECK_INPUTS}"] = "1"'],
            )
        ]


def load_package(path: Path, device: "torch.device") -> Any:
    os.environ.setdefault(_CHECK_INPUTS, "1")
    load = private_api.get("torch._inductor:aoti_load_package")
    return load(str(path), device_index=-1 if device.index is None else device.index)


class ExistingPackage:
    """It checks its inputs, except those that it would refuse for a size of 1. They go to a second copy of it."""

    def __init__(self, path: Path, device: "torch.device") -> None:
        self._load = functools.partial(load_package, path, device)
        self.checking, self._trusting = self._load(), None
        self._refused: set[tuple[Any, ...]] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._refused or _shapes([args, kwargs]) not in self._refused:
            try:
                return self.checking(*args, **kwargs)
            except RuntimeError as error:
                if _REFUSAL_OF_ONE not in str(error):
                    raise
            self._refused.add(_shapes([args, kwargs]))
        if self._trusting:
            return self._trusting(*args, **kwargs)
        with mock.patch.dict(os.environ, {_CHECK_INPUTS: "0"}):  # A package reads it at its first call.
            trusting = self._trusting = self._load()
            return trusting(*args, **kwargs)


def _shapes(arguments: Any) -> tuple[Any, ...]:
    from torchparity.models import tree

    return tuple(getattr(leaf, "shape", None) for leaf in tree.leaves(arguments, "").values())


def in_layout(run: Callable[..., Any], example: Sequence["torch.Tensor"]) -> tuple[Callable[..., Any], list[str]]:
    """``run`` as a careful caller uses a package, copying tensors into the example's layout, and a note of that."""
    import torch

    from torchparity.calls.state import identical

    orders = [tensor.dim_order() for tensor in example]

    def call(*tensors: torch.Tensor) -> Any:
        given = [
            tensor
            if tensor.permute(order).is_contiguous()
            else torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
            for tensor, order in zip(tensors, orders, strict=True)
        ]
        copies = [
            (tensor, copy, copy.clone()) for tensor, copy in zip(tensors, given, strict=True) if copy is not tensor
        ]
        outputs = run(*given)
        for tensor, copy, before in copies:
            if not identical(copy, before):
                tensor.copy_(copy)
        return outputs

    return call, [_STRIDES] if any(tensor.numel() > 1 for tensor in example) else []
