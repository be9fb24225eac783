"""The table of back ends: from a name, or from stored options, to the back end."""

import pkgutil
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torchparity.common.errors import unknown

if TYPE_CHECKING:
    import torch

    from torchparity.backends.base import BaseBackend

BACKENDS = {
    "dynamo-onnx": "onnx.dynamo:DynamoOnnx",
    "torchscript-onnx": "onnx.torchscript:TorchScriptOnnx",
    "inductor": "torch.inductor:Inductor",
    "export": "torch.export:Export",
    "aot-inductor": "torch.aot_inductor:AotInductor",
    "openvino": "openvino:OpenVino",
    "executorch": "executorch:ExecuTorch",
    "candidate": "candidate.backend:Candidate",
    "onnx-file": "onnx.file:OnnxFile",
    "pt2-file": "torch.pt2_file:Pt2File",
    "pte-file": "pte_file:PteFile",
}
FILE_FLAGS = {name.removesuffix("-file"): name for name in BACKENDS if name.endswith("-file")}  # as in --onnx FILE
NAMES = [name for name in BACKENDS if name not in (*FILE_FLAGS.values(), "candidate")]
EXPORTERS = ("dynamo-onnx", "torchscript-onnx")
DEFAULT_COMPILER = "inductor"
DEFAULT_BACKENDS = (*EXPORTERS, DEFAULT_COMPILER)


def class_of(base: str) -> "type[BaseBackend]":
    """A name that is not in the table is the user's ``module:object``, or else a back end of ``torch.compile``."""
    home = BACKENDS.get(base) or ("user:UserBackend" if ":" in base else "torch.compiled:Compiled")
    kind: type[BaseBackend] = pkgutil.resolve_name(f"torchparity.backends.{home}")
    return kind


def create(base: str, **options: Any) -> "BaseBackend":
    return class_of(base)(base=base, **options)


def parse(value: Any) -> Any:
    """For pydantic: a stored or configured table, as the back end that its ``base`` names."""
    if isinstance(value, Mapping) and isinstance(value.get("base"), str):
        return class_of(value["base"]).model_validate(value)
    return value


def preflight(backend: "BaseBackend", device: "torch.device", configured: Sequence[str] = ()) -> None:
    """Refuse, before any work, a back end that cannot run here. ``configured`` are the names in the config."""
    import torch

    compilers = [] if backend.base in BACKENDS or ":" in backend.base else torch.compiler.list_backends(exclude_tags=())
    if compilers and backend.base not in compilers:
        listed = ", ".join([*NAMES, *configured, "module:object", "or one of torch.compiler.list_backends()"])
        raise unknown("back end", backend.base, [*NAMES, *configured, *compilers], listed=listed)
    backend.validate_for(device.type)
    backend.with_workaround().preflight(device)
