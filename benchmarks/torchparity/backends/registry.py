"""From a back end's name to the object that does the work."""

import inspect
import pkgutil
from collections.abc import Sequence
from typing import Any

import torch

from torchparity.backends import compiled
from torchparity.backends.base import Backend
from torchparity.backends.spec import DEFAULT_BACKENDS, DYNAMO_ONNX, ONNX_FILE, TORCHSCRIPT_ONNX, BackendSpec
from torchparity.errors import UsageError, describe, unknown
from torchparity.models import names

# Imported when asked for. Any other name is a back end of torch.compile.
_EXPORTERS = {
    DYNAMO_ONNX: "torchparity.backends.dynamo_onnx:DynamoOnnx",
    TORCHSCRIPT_ONNX: "torchparity.backends.torchscript_onnx:TorchScriptOnnx",
}
# Arguments of torch.onnx.export: those that torchparity gives, and those that each exporter accepts and never reads.
_OUR_ARGUMENTS = {"model", "args", "kwargs", "f", "dynamo", "input_names", "output_names"}
_OUR_ARGUMENTS |= {"opset_version", "dynamic_shapes", "dynamic_axes"}
_IGNORED_ARGUMENTS = {
    DYNAMO_ONNX: {
        "training", "operator_export_type", "do_constant_folding", "custom_opsets", "export_modules_as_functions",
        "autograd_inlining",
    },
    TORCHSCRIPT_ONNX: {
        "external_data", "custom_translation_table", "report", "optimize", "verify", "profile",
        "dump_exported_program", "artifacts_dir",
    },
}  # fmt: skip


def create(spec: BackendSpec, *, freezing: bool = False, all_dynamic: bool = False, lossy: bool = False) -> Backend:
    """``lossy`` says that the target has a tolerance."""
    backend: Backend
    if spec.base in _EXPORTERS:
        backend = pkgutil.resolve_name(_EXPORTERS[spec.base])(spec)
    elif spec.base == ONNX_FILE:
        casts_floats = bool(lossy or spec.precision or spec.tolerance)
        backend = pkgutil.resolve_name("torchparity.backends.onnx_file:OnnxFile")(spec, casts_floats)
    else:
        value = names.resolve(names.split(spec.base)) if spec.is_users else spec.base
        backend = adopt(value, spec, freezing=freezing, all_dynamic=all_dynamic)
    return backend


def adopt(value: Any, spec: BackendSpec, *, freezing: bool = False, all_dynamic: bool = False) -> Backend:
    """A user's object as a back end: one of ours, a class of one, or a compiler for ``torch.compile``."""
    if inspect.isclass(value) and hasattr(value, "prepare"):
        value = value(**spec.options)
    if isinstance(value, Backend):
        return value
    if isinstance(value, str) or callable(value):
        return compiled.Compiled(spec, value, freezing=freezing, all_dynamic=all_dynamic)
    raise UsageError(
        f"{spec.base} is no back end: it needs a prepare(request) method, or to be a torch.compile back end"
    )


def check(spec: BackendSpec, device: torch.device, other_names: Sequence[str] = ()) -> None:
    """Refuse, before any work, a back end that cannot run here."""
    if spec.is_onnx:
        from torchparity.backends import onnx_runtime

        onnx_runtime.providers(spec, device)
        onnx_runtime.session_options(spec, 1)
        _check_export_options(spec)
    elif spec.is_users:
        try:
            create(spec)
        except (Exception, SystemExit) as error:
            raise UsageError(f"cannot load back end {spec.base}: {describe(error)}") from None
    else:
        if spec.base not in (valid := torch.compiler.list_backends(exclude_tags=())):
            raise unknown("back end", spec.base, [*DEFAULT_BACKENDS, *other_names, *valid])
        compiled.check_toolchain(spec.base, device)
        try:
            torch.compile(lambda: None, backend=spec.base, mode=spec.mode, options=spec.options or None)
        except RuntimeError as error:
            raise UsageError(f"back end {spec.base}: {describe(error, 200)}") from None


def _check_export_options(spec: BackendSpec) -> None:
    accepted = inspect.signature(torch.onnx.export).parameters
    for key in spec.export_options:
        if key not in accepted:
            raise unknown("export option", key, accepted)
        if key in _OUR_ARGUMENTS:
            raise UsageError(f"export option {key} follows from the back end's base and opset, and from the target")
        if key in _IGNORED_ARGUMENTS[spec.base]:
            raise UsageError(f"export option {key} does not apply to {spec.base}, which would ignore it")
