"""What the back ends for existing files share."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from torchparity.backends.base import BaseBackend
from torchparity.backends.protocol import Prepared, Request
from torchparity.common.errors import UsageError, unknown
from torchparity.common.files import digest
from torchparity.models.case_options import CaseOptions
from torchparity.models.transformers import extras, hub
from torchparity.results.record import Stage

if TYPE_CHECKING:
    import torch

    from torchparity.backends.flat import FlatModel
    from torchparity.models.inputs import Inputs
    from torchparity.models.loaded import LoadedModel

_RETURN_THEM = "Write a target function whose model returns those outputs too."


@dataclass(frozen=True)
class FreeDim:
    """A dimension of an input whose size a file leaves open."""

    symbol: str = ""  # its name or its formula, if it has one
    min: int = 1
    max: int | None = None
    # Where a file says exactly which sizes belong together: {"s0": 2} for a size of ``2 * s0 + 1``.
    factors: Mapping[str, int] = field(default_factory=dict)
    may_be_refused: bool = False  # The file may have further conditions on it, which it enforces with an error.

    @property
    def step(self) -> int:
        """From one of its sizes to the next."""
        return math.gcd(*self.factors.values()) or 1

    def nearest(self, size: int) -> int:
        """The size itself if the file takes it, or else one that is close to it."""
        size = max(self.min, min(size, self.max or size))
        return size - (size - self.min) % self.step


FreeDims = Mapping[str, Mapping[int, FreeDim]]  # by the path of each of the model's tensors that the file takes


class FileBackend(BaseBackend):
    """An existing file, from any tool, that is checked against the model."""

    file: str | None = None  # a path, or hf:OWNER/NAME/PATH
    static: bool = False  # The file's own dynamic axes are not varied.

    flag: ClassVar[str]  # that names such a file, and its usual ending

    @property
    def path(self) -> Path:
        file = self.file or ""
        return hub.downloaded(file) if file.startswith(hub.PREFIX) else Path(file)

    def download(self, file: str) -> None:
        """From the hub, with any further files that it needs."""
        hub.download(file)

    def validate_for(self, device_type: str) -> None:
        super().validate_for(device_type)
        if not self.file:
            raise UsageError(f"{self.base} needs a file; use --{self.flag} FILE")
        if self.file.startswith(hub.PREFIX):
            self.download(self.file)
        if not self.path.exists():
            raise unknown(f"{self.flag.upper()} file", self.file, map(str, self.path.parent.glob(f"*.{self.flag}")))

    def least_memory(self, weights: int, *, is_half: bool) -> int:
        """A quantised file is smaller than the model."""
        return self.path.stat().st_size if self.path.is_file() else 0

    def cannot_explain(self) -> str:
        """The reason, if `explain` cannot look into the file."""
        return "the values inside such a file cannot be read; explain the back end that made it"

    def input_names(self) -> Sequence[str]:
        """A library's model gets its optional inputs only if they are here."""
        return list(self.input_shapes() or ())

    def output_names(self) -> Sequence[str]:
        """Those that are known before it runs."""
        return ()

    def input_shapes(self) -> Mapping[str, Sequence[int | None]] | None:
        """None stands for any size."""
        return None

    def input_ranges(self) -> Mapping[str, Sequence[int | FreeDim | None]]:
        """The shapes again, with any limits on the open sizes. A library's example is made to fit them."""
        return self.input_shapes() or {}

    def free_dims(self, loaded: "LoadedModel") -> FreeDims:
        """Nothing where the file does not fit the model. ``prepare`` says so, at its own stage."""
        return {}

    def varies_sizes(self, options: CaseOptions) -> bool:
        """Whether those axes are checked. ``--dynamic-batch`` asks for the batch alone."""
        return options.shapes == "dynamic" or (options.shapes == "static" and not self.static)

    def check_case(self, options: CaseOptions, *, is_library_model: bool) -> None:
        if options.generate and is_library_model:
            raise UsageError(f"--generate cannot run a {self.flag.upper()} file, for which there is no usual layout")

    def sources(self) -> dict[str, str]:
        """Those in a folder are known once it has run."""
        return {self.file or "": digest(self.path)} if self.path.is_file() else {}


def serve(
    request: Request, flat: "FlatModel", outputs_of: Callable[..., Mapping[str, Any]], unused: Sequence[str]
) -> Prepared:
    """A file as a function that is called like the model. ``outputs_of`` takes the tensors of the flat model."""
    import torch

    from torchparity.backends import pairing

    request._enter(Stage.RUN)
    with torch.no_grad():
        answer = outputs_of(*flat.inputs)
    eager = dict(zip(flat.output_names, flat.example_outputs, strict=True))
    paths = dict(zip(flat.output_names, flat.output_paths, strict=True))
    customary = extras.among(flat.output_paths, request._example_output)
    optional = [name for name, value in eager.items() if paths[name] in customary or isinstance(value, int)]
    paired = pairing.pair(answer, eager, optional)
    if not paired.places:
        raise UsageError(
            f"cannot match the file's outputs ({', '.join(answer)}) to the model's ({', '.join(eager)}) by name, "
            "shape or order; write a target function that returns what the file does"
        )

    def run(*tensors: torch.Tensor) -> list[Any]:
        results, got = dict(eager), outputs_of(*tensors)
        for name, place in paired.places.items():
            value, own = got[name], eager[place]
            are_floats = all(torch.is_tensor(each) and each.is_floating_point() for each in (value, own))
            results[place] = value.to(own.dtype) if request._states_loss and are_floats else value
        return list(results.values())

    notes = [f"the file does not take: {', '.join(unused)}"] if unused else []
    remark = ""
    if paired.how:
        pairs = ", ".join(f"{name} with {paired.places[name]} (by {how})" for name, how in paired.how.items())
        notes.append(f"the file's outputs were paired with the model's: {pairs}")
        remark = f"The file's outputs were paired with the model's: {pairs}"
    further = ", ".join(name for name in answer if name not in paired.places)
    unchecked = {f"only in the file, so not compared: {further}": _RETURN_THEM} if further else {}
    if paired.swapped:
        remark += f". They are swapped: {', and '.join(paired.swapped)}. Give them the model's names or its order"
    lacks = frozenset(path for name, path in paths.items() if name not in paired.places.values())
    return Prepared(flat.restore(run), notes=notes, unchecked=unchecked, lacks=lacks, pairing=remark)


def input_type(name: str, kind: "torch.dtype", tensor: "torch.Tensor", casts_floats: bool) -> "torch.dtype":
    """The type in which a file that takes an input as ``kind`` is given the model's tensor."""
    import torch

    if not (kind.is_floating_point and tensor.is_floating_point()):
        return kind if {kind, tensor.dtype} == {torch.int32, torch.int64} else tensor.dtype
    if kind != tensor.dtype and not casts_floats:
        raise UsageError(
            f"the file takes {name} as {kind}, but the model as {tensor.dtype}; "
            "state the file's precision with --precision"
        )
    return kind


def positional_arguments(
    module: "torch.nn.Module", example: "Inputs", count: int, keywords: Sequence[str], flat_names: Sequence[str]
) -> list[str]:
    """For a file that keeps the call that it was exported with: the model's arguments that it takes by position."""
    given = example.by_name()
    order = [*inspect.signature(module.forward).parameters, *given]
    others = sorted((name for name in given if name not in keywords), key=order.index)
    if set(keywords) - {*given, *flat_names} or count > len(others):
        takes = ", ".join([f"{count} argument(s) by position", *keywords])
        raise UsageError(f"the file takes {takes}, but the target gives {', '.join(given)}")
    return others[:count]


def match_inputs(in_file: Sequence[str], in_model: Sequence[str]) -> list[int]:
    """For each of a file's inputs, its place among the model's: by name, or else by order.

    Example:
        >>> match_inputs(["mask", "ids"], ["ids", "mask", "unused"])
        [1, 0]
        >>> match_inputs(["input.1", "mask"], ["ids", "mask"])
        [0, 1]
    """
    free = [index for index, name in enumerate(in_model) if name not in in_file]
    unmatched = [name for name in in_file if name not in in_model]
    if unmatched and len(unmatched) != len(free):
        raise UsageError(
            f"cannot match the file's inputs ({', '.join(in_file)}) to the model's ({', '.join(in_model)}) by name "
            f"or by order; write a target function whose inputs have the file's names or order"
        )
    places = dict(zip(unmatched, free, strict=False))
    return [places[name] if name in places else in_model.index(name) for name in in_file]
