"""What a back end is given, and what it gives back."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from torchparity.calls.emulation import Emulation
from torchparity.models.case_options import CaseOptions
from torchparity.results.record import Cause, Compilation, Stage

if TYPE_CHECKING:
    import torch

    from torchparity.backends.flat import FlatModel
    from torchparity.comparisons.reference.reference import Reference
    from torchparity.models.inputs import Inputs


@dataclass(frozen=True, kw_only=True)
class Request:
    """A model for a back end to prepare. Only torchparity makes these.

    Attributes:
        module: The model, on ``device``, in its dtype and mode. You may edit it in place.
        args: The example's positional arguments.
        kwargs: The example's keyword arguments.
        dynamic_axes: For each tensor input that has any, its dynamic dimensions and their names. An input is
            named by its parameter and its path there, as ``x`` or ``batch.ids``.
        device: Where the inputs are.
        training: Whether gradients will be taken of the outputs.
        threads: How many CPU threads to use, so that timings compare with eager's.
        folder: An empty folder for files, removed after the case.
    """

    module: "torch.nn.Module"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dynamic_axes: Mapping[str, Mapping[int, str]]
    device: "torch.device"
    training: bool
    threads: int
    folder: Path
    _example_output: Any
    _largest_sizes: Mapping[str, Mapping[int, int]] = field(default_factory=dict)  # as in `dynamic_axes`
    _autocast_dtype: "torch.dtype | None" = None
    _options: CaseOptions = field(default_factory=CaseOptions)
    _states_loss: bool = False  # The user has stated a precision or a tolerance.
    _draws: bool = False  # The model draws random numbers.
    _reference: "Reference | None" = None
    _has_varying_integers: bool = False  # A Python integer differs between the example and another given input.
    _shares_process: bool = False
    _emulation: Emulation | None = None  # given where the model is checked in half precision
    _enter: Callable[[Stage], None] = field(default=lambda stage: None)

    @property
    def _inputs(self) -> "Inputs":
        from torchparity.models.inputs import Inputs

        return Inputs.of(self.module, self.args, self.kwargs)

    def flatten(self) -> "FlatModel":
        """The model as exporters like it: positional tensors in, and a tuple of tensors out.

        The result is a module with ``inputs``, and with ``input_names``, ``output_names`` and ``dynamic_axes``
        as ``torch.onnx.export`` takes them. Its ``restore(run)`` turns a function of those tensors into one
        that is called like the model. Its other attributes are private.
        """
        from torchparity.backends.flat import FlatModel

        return FlatModel(
            self.module, self._inputs, self._example_output, self.device, self._autocast_dtype, self.dynamic_axes
        )


@runtime_checkable
class Backend(Protocol):
    """Any object with this method is a back end. Name it as ``--backend module:object``.

    Training cases are skipped unless it also has ``supports_training = True``.

    Example:
        >>> import torch
        >>> from torchparity import assert_parity
        >>> class Exported:
        ...     def prepare(self, request):
        ...         flat = request.flatten()
        ...         return flat.restore(torch.export.export(flat, flat.inputs).module())
        >>> assert_parity(torch.nn.Linear(4, 2), (torch.randn(3, 4),), backend=Exported())
    """

    def prepare(self, request: Request) -> Callable[..., Any]:
        """Export or compile the model, and return a function that is called as the model is."""
        ...


@dataclass(frozen=True)
class OtherForm:
    """A further form in which users run what a back end has made. It must be right on their own inputs too."""

    name: str  # It begins the message of a failure, as in "with its weights compressed".
    prepare: Callable[[], "Prepared"]
    precision: str | None = None  # where it is meant to be less exact than the first form
    advice: str | None = None
    is_ours: bool = False  # torchparity has made it, so an error in it is no fault of the back end.


class OutOfBounds(Exception):
    """A back end was stopped before it used memory that is not its own. That is no refusal of the input."""


@dataclass
class Prepared:
    """What the built-in back ends return: the function, and what the harness may ask of it."""

    call: Callable[..., Any]
    settings: Callable[[], AbstractContextManager[Any]] = nullcontext  # to be in force during calls
    guards: Callable[[], AbstractContextManager[Any]] = nullcontext  # and these too, unless the calls are timed
    # Where `call` was made to draw eager's random numbers: the plain compilation, which draws its own.
    default_call: Callable[..., Any] | None = None
    reload: Callable[[], None] | None = None  # returns its own copies of the model's buffers to the start state
    compilation: Callable[[], Compilation] = lambda: Compilation(seconds=0)  # a compiler's counters so far
    fallback: Callable[[], Cause | None] = lambda: None  # why the back end did not really run, if so
    release_memory: Callable[[], None] = lambda: None
    notes: Sequence[str] = ()  # what a reader must know to weigh the result
    # What may go wrong where it ships and cannot be tried here, with what to do. It fails a strict check.
    unchecked: Mapping[str, str] = field(default_factory=dict)
    size_limits: Mapping[str, Sequence[int]] = field(default_factory=dict)  # by axis: just outside its graph's range
    # The source lines where it took a tensor's value for a constant. None means that it cannot tell.
    frozen_lines: Collection[tuple[str, int]] | None = None
    later_notes: Callable[[], Sequence[str]] = lambda: ()  # those that only its calls bring to light
    # By line of the model's source, the parts of a compiler that it has reached. Only a screening form says so.
    reached: Mapping[str, Collection[str]] = field(default_factory=dict)
    why_not_timed: Callable[[], str] = lambda: ""
    # Of a candidate:
    unpaired: Sequence[str] = ()  # the model's parameters and buffers that it has no partner for
    extra_parameters: Sequence[str] = ()  # its own that have none in the model
    unfrozen: Sequence[str] = ()  # what it trains and the model does not
    variants: Callable[[], Sequence[str]] = lambda: ()  # the other ways in which it may run, as its calls have shown
    choose_variant: Callable[[int], None] = lambda number: None  # counted from 1
    other_form: OtherForm | None = None
    emulation: Emulation = field(default_factory=Emulation)
    is_emulated: bool = False  # Its settings turn that emulation on.
    is_on_software_driver: bool = False  # It is meant for a GPU, and runs on the CPU.
    # Of an existing file:
    files: Sequence[Path] = ()  # It and the files of its weights.
    is_quantised: bool = False
    # Where it has no branch on a value: finds the lines that a trace of the model freezes.
    traced_lines: Callable[[], Collection[tuple[str, int]]] | None = None
    lacks: frozenset[str] = frozenset()  # the outputs of the model that it does not have
    is_refusal: Callable[[str], bool] = lambda message: True  # whether an error only turns down a size
    pairing: str = ""  # how its outputs were paired with the model's, where names did not settle it

    @property
    def file_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)
