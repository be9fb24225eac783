"""What a target function may return, beyond ``(module, args)`` and ``(module, args, kwargs)``."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

from torchparity.models.axis import Axis

if TYPE_CHECKING:
    import torch

    from torchparity.models.recording.recorder import Recording


@dataclass(frozen=True)
class Tolerance:
    """An error accepted on purpose, as a share of each output's largest value. Results show the reason.

    Example:
        >>> from torchparity import Tolerance
        >>> Tolerance(0.02, "weights are quantised to int8").relative
        0.02
    """

    relative: float
    reason: str

    def __post_init__(self) -> None:
        if not (math.isfinite(self.relative) and 0 < self.relative < 1):
            raise ValueError(f"a tolerance is a share between 0 and 1, not {self.relative}")
        if not self.reason.strip():
            raise ValueError("a tolerance needs its reason")


@dataclass(frozen=True)
class Target:
    """A model with its example input.

    Each of ``more_inputs`` is a tuple in place of ``args``, a dict that replaces arguments by name, or a whole call
    as ``(args, kwargs)``. ``probes=False`` stops torchparity from generating further inputs from the example.

    ``valid`` is called as the model is, and says whether the model is meant for those inputs. Only such
    inputs are generated. ``feedback`` is for a recurrent model: it maps an argument's name to the output that
    is passed there in the next call, such as ``{"hidden": "out[1]"}``. ``preprocess`` is for ``--data``: it
    makes one input, in the form of ``more_inputs``, from a list of texts, images or sounds. ``postprocess`` is
    for ``--require``: it turns the model's output into what you ship, on both sides, before the metrics are taken.
    If it has a second parameter, that gets the model's arguments by name.

    ``fixed_decisions`` names the decisions on a tensor's value that go the same way on all of your inputs, so that an
    export may freeze them. Each is a part of its line of source code, such as ``"x.max() > 200"``.

    ``loss_on`` names the outputs that your loss uses in training, such as ``["out[0]"]``, where it does not use all.

    Example:
        >>> import torch
        >>> from torchparity import Axis, Target
        >>> target = Target(
        ...     torch.nn.Linear(4, 2),
        ...     (torch.randn(3, 4),),
        ...     more_inputs=[(torch.zeros(3, 4),)],
        ...     dynamic_axes=[Axis("batch", {0: 0}, max=64)],
        ... )
        >>> len(target.more_inputs)
        1
    """

    module: "torch.nn.Module"
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    more_inputs: Sequence[tuple[Any, ...] | Mapping[str, Any]] = ()
    dynamic_axes: Sequence[Axis] = ()
    tolerance: Tolerance | None = None
    probes: bool = True
    valid: Callable[..., Any] | None = None
    feedback: Mapping[str, str | int] = field(default_factory=dict)
    preprocess: Callable[[list[Any]], Any] | None = None
    fixed_decisions: Sequence[str] = ()
    postprocess: Callable[..., Any] | None = None
    loss_on: Sequence[str] = ()
    _recording: "Recording | None" = field(default=None, repr=False)

    @classmethod
    def from_calls(
        cls,
        module: "torch.nn.Module",
        run: Callable[[], Any],
        *,
        keep: Callable[[dict[str, Any]], Any] | None = None,
        **fields: Any,
    ) -> "Target":
        """Call ``run()``, and make a target of the calls that it makes to ``module`` or to its ``forward``.

        A typical call is the example, and a varied sample of the others is ``more_inputs``. Dimensions that varied are
        ``dynamic_axes``. Where calls differ in structure, the most frequent structure is used. Printing the target
        shows all that.

        Args:
            module: The model, or any layer of it.
            run: Your program, as a function without arguments.
            keep: It gets each call's arguments as a dict by name, and says whether to use that call.
            fields: Other fields of the target, such as ``tolerance``. ``dynamic_axes`` replaces those that were seen.

        Raises:
            ValueError: ``run`` made no call that could be used. An error of ``run`` itself is raised as it is.

        Example:
            >>> import torch
            >>> from torchparity import Target
            >>> layer = torch.nn.Linear(4, 2)
            >>> print(Target.from_calls(layer, lambda: [layer(torch.randn(rows, 4)) for rows in (2, 5, 9)]))
            recorded 3 calls: call 2 is the example, and more_inputs holds 2 of the others
            dynamic_axes=[Axis('batch', {'input': 0}, min=2, max=9)]
        """
        from torchparity.models.recording import recorder

        cls(module, **fields)  # A mistake in these shows before a long run.
        return cls(module, **recorder.record(module, run, keep, fields))

    def __str__(self) -> str:
        return "\n".join([*self._notes, *self._recording.left_out]) if self._recording else repr(self)

    @property
    def _notes(self) -> list[str]:
        """Of a recorded target. The config may have replaced its axes since."""
        if not self._recording:
            return []
        axes = f"dynamic_axes=[{', '.join(map(str, self.dynamic_axes))}]"
        return [*self._recording.notes, axes if self.dynamic_axes else f"{axes}, so no other size is tried"]

    def __post_init__(self) -> None:
        if not isinstance(self.tolerance, Tolerance | None):
            raise ValueError(f"tolerance takes a torchparity.Tolerance(share, reason), not {self.tolerance!r}")
        if not isinstance(self.dynamic_axes, Sequence) or not all(isinstance(a, Axis) for a in self.dynamic_axes):
            raise ValueError("dynamic_axes takes a list of torchparity.Axis, such as [Axis('batch', {'x': 0})]")
        if not isinstance(self.more_inputs, Sequence):
            raise ValueError("more_inputs takes a list, with a tuple or a dict for each further input")
        if self.valid is not None and not callable(self.valid):
            raise ValueError("valid takes a function that is called as the model is, and returns True or False")
        is_list = isinstance(self.fixed_decisions, list | tuple)
        if not (is_list and all(isinstance(text, str) and text.strip() for text in self.fixed_decisions)):
            raise ValueError("fixed_decisions takes a list of parts of source lines, such as ['x.max() > 200']")
        if self.postprocess is not None and not callable(self.postprocess):
            raise ValueError("postprocess takes a function from the model's output to what you ship")
        if not (isinstance(self.loss_on, list | tuple) and all(isinstance(path, str) for path in self.loss_on)):
            raise ValueError("loss_on takes a list of outputs, such as ['out[0]']")
        if not isinstance(self.feedback, Mapping):
            raise ValueError("feedback takes a dict from arguments to outputs, such as {'hidden': 'out[1]'}")
