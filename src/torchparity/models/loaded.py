"""A target made ready for one case: on its device, in its dtype and mode, with its axes bound."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from torchparity.common.errors import UsageError
from torchparity.models import dynamic
from torchparity.models.built import Built, Samples
from torchparity.models.case_options import CaseOptions
from torchparity.models.decoding import Generation
from torchparity.models.dynamic import BoundAxis
from torchparity.models.examples import Dataset
from torchparity.models.inputs import Calls, Feedback, Inputs, feeding
from torchparity.models.target import Target, Tolerance

CASTS = {"float16": torch.float16, "bfloat16": torch.bfloat16}
AUTOCASTS = {"amp_fp16": torch.float16, "amp_bf16": torch.bfloat16}


@dataclass(frozen=True)
class LoadedModel:
    module: torch.nn.Module
    example: Inputs
    more_inputs: list[Inputs]
    axes: list[BoundAxis]
    device: torch.device
    training: bool
    autocast_dtype: torch.dtype | None
    precision: torch.dtype  # the coarsest type whose rounding is accepted
    tolerance: Tolerance | None
    probes: bool  # Inputs are derived from the example.
    seed: int
    grad_inputs: frozenset[str]  # the inputs that the target itself marked as needing gradients
    states_loss: bool = False  # The user has stated a precision or a tolerance.
    stated_precision: torch.dtype | None = None  # The back end may compute every value in this type.
    finest: torch.dtype = torch.float64  # No value is judged more finely than this.
    # Where a float32 model ships in a lower precision: the most that this may cost an output on the user's own inputs.
    loss_limit: float | None = None
    original: Any = None  # where --dtype has made it half precision for an export: its `lowering.Original`
    sequences: Mapping[str, Calls] = field(default_factory=dict)  # of several calls, by name
    is_mixed: bool = False  # Its floats are of several types, so each output has a precision of its own.
    search: str = "off"
    saved_input: str | None = None
    valid: Callable[..., Any] | None = None
    fixed_decisions: Sequence[str] = ()
    loss_on: Sequence[str] = ()  # the paths of the outputs that the loss uses, if not all
    feedback: Feedback | None = None
    feedback_calls: int | None = None
    convert: Callable[[Inputs], Inputs] = lambda inputs: inputs  # to the model's device, dtype and memory format
    data: Dataset | None = None
    requirements: Sequence[str] = ()  # on metrics, which then take the place of the comparison by element
    postprocess: Callable[..., Any] | None = None  # of the outputs, before the metrics
    outputs: Sequence[str] = ()  # as the user has named them
    has_made_up_inputs: bool = False  # Its `more_inputs` come from a suite, and not from the user.
    is_recorded: bool = False  # by `Target.from_calls`
    left_out: Sequence[str] = ()  # the inputs that its builder left out, for their cost or their structure
    cast: torch.dtype | None = None  # to which the model and its inputs were converted
    # As in Built:
    construct: Callable[[Callable[..., Any]], Any] | None = None
    generation: Generation | None = None
    notes: Sequence[str] = ()
    weights: str | None = "user"
    samples: Samples | None = None
    constants_count: bool = False

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.autocast_dtype) if self.autocast_dtype else nullcontext()

    def accepts(self, inputs: Inputs) -> bool:
        """Whether the target calls these inputs valid."""
        if self.valid is None:
            return True
        given = inputs.clone()
        return bool(torch.as_tensor(self.valid(*given.args, **given.kwargs)).all())

    def has_varying_integers(self) -> bool:
        integers = {path: leaf for path, leaf in self.example.leaves().items() if type(leaf) is int}
        others = (item for inputs in self.more_inputs for item in inputs.leaves().items())
        return any(type(leaf) is int and leaf != integers.get(path, leaf) for path, leaf in others)

    def dynamic_dims(self) -> dict[str, dict[int, str]]:
        """For each input with dynamic dimensions, their axis names."""
        tensors = self.example.tensors()
        dims: dict[str, dict[int, str]] = {}
        for bound in self.axes:
            size = bound.size(self.example)
            for name, own in bound.dims.items():
                for dim in own:
                    has_offset = tensors[name].shape[dim] != size
                    dims.setdefault(name, {})[dim] = bound.axis.name + (f"_of_{name}" if has_offset else "")
        return dims

    def largest_given(self, bound: BoundAxis, *, with_data: bool = False) -> int:
        """Among the example and the further inputs. ``with_data`` reads all of the data too."""
        name, (dim, *_) = next(iter(bound.dims.items()))
        batches = self.data.batches() if self.data and with_data else ()
        given = itertools.chain([self.example], self.more_inputs, (batch.inputs for batch in batches))
        tensors = (inputs.tensors().get(name) for inputs in given)
        return max(tensor.shape[dim] for tensor in tensors if tensor is not None and tensor.dim() > dim)

    def largest_dims(self) -> dict[str, dict[int, int]]:
        """As ``dynamic_dims``, with the largest size that each is known to take."""
        tensors = self.example.tensors()
        dims: dict[str, dict[int, int]] = {}
        for bound in self.axes:
            largest = max(self.largest_given(bound), bound.axis.max or 0, *bound.axis.sizes)
            growth = largest - bound.size(self.example)
            for name, own in bound.dims.items():
                dims.setdefault(name, {}).update({dim: tensors[name].shape[dim] + growth for dim in own})
        return dims


def cut_short(loaded: LoadedModel, limit_of: Callable[[LoadedModel, BoundAxis], int | None]) -> LoadedModel:
    """The model with its axes ending where a back end's do. A range or sizes that the user has declared stay."""
    axes, notes = [], list(loaded.notes)
    for bound in loaded.axes:
        axis, limit = bound.axis, limit_of(loaded, bound)
        may_change = not axis.sizes and (axis.max is None or loaded.weights != "user")
        if may_change and limit and axis.min < limit < (axis.max or math.inf):
            bound = replace(bound, axis=replace(axis, max=limit), is_cut_short=True)
            notes.append(f"the back end is built for {axis.name} up to {limit}, so no larger size was checked")
        axes.append(bound)
    return replace(loaded, axes=axes, notes=notes)


def as_target(value: Any) -> Target:
    """What a target function returned, in its full form."""
    if isinstance(value, tuple | list) and len(value) in (2, 3):
        value = Target(*value)
    if not isinstance(value, Target):
        raise UsageError(
            "a target returns (module, args), (module, args, kwargs) or a torchparity.Target, "
            f"not {type(value).__name__}"
        )
    if not isinstance(value.module, torch.nn.Module):
        raise UsageError(f"the model must be a torch.nn.Module, not {type(value.module).__name__}")
    if not isinstance(value.kwargs, Mapping):
        raise UsageError(f"kwargs must be a dict, not {type(value.kwargs).__name__}")
    if isinstance(value.args, Mapping):
        raise UsageError("args must be a tuple; give keyword arguments third, as (module, (), kwargs)")
    return replace(value, args=_as_args(value.args))


def _as_args(args: Any) -> tuple[Any, ...]:
    return tuple(args) if isinstance(args, tuple | list) else (args,)


def device_of(module: torch.nn.Module, example: Inputs) -> torch.device:
    tensors = (*module.parameters(), *example.tensors().values(), *module.buffers())
    return tensors[0].device if tensors else torch.device("cpu")


def prepare(built: Built, options: CaseOptions) -> LoadedModel:
    """Move and cast the module in place. float32 leaves it in the dtypes that it was built with."""
    target, dtype, device, training = built.target, options.dtype, options.device, options.training
    module, cast = target.module, CASTS.get(dtype)
    example = Inputs.of(module, target.args, target.kwargs)
    grad_inputs = frozenset(name for name, tensor in example.tensors().items() if tensor.requires_grad)
    more = [example.another(module, item) for item in target.more_inputs]
    if any(torch.nn.parameter.is_lazy(tensor) for tensor in (*module.parameters(), *module.buffers())):
        first = example.clone()
        module(*first.args, **first.kwargs)
    module.train(training)
    if device or cast:
        module.to(device=device, dtype=cast)
    if options.channels_last:
        for weight in (*module.parameters(), *module.buffers()):
            if weight.dim() == 4:
                weight.data = weight.data.contiguous(memory_format=torch.channels_last)

    def convert(inputs: Inputs) -> Inputs:
        inputs = inputs.map_values(lambda t: t.to(device=device, dtype=cast if t.is_floating_point() else None))
        if options.channels_last:
            inputs = inputs.map(lambda _, t: t.contiguous(memory_format=torch.channels_last) if t.dim() == 4 else t)
        return inputs

    example, more = convert(example), [convert(inputs) for inputs in more]
    sequences = {}
    if built.generation:
        with torch.no_grad(), torch.autocast(device_of(module, example).type, AUTOCASTS.get(dtype), dtype in AUTOCASTS):
            prompts = built.generation.inputs(lambda prompt: convert(Inputs((), dict(prompt), ())).kwargs)
        sequences = {name: Calls.single(Inputs((), kwargs, ())) for name, kwargs in prompts.items()}
        example = sequences.pop(next(iter(sequences))).inputs[0]
    declared = list(target.dynamic_axes)
    if options.shapes != "static" and not built.generation and all(axis.name != dynamic.BATCH for axis in declared):
        declared.insert(0, dynamic.batch_axis(example))
    axes = [dynamic.bind(axis, example) for axis in declared]
    for index, bound in enumerate(axes):
        if bound.size(example) <= 1:  # Tracers take a size of 0 or 1 for a constant.
            if built.weights == "user":
                axes[index] = replace(bound, given_size=bound.size(example))
            example = bound.resize(example, min([size for size in bound.axis.sizes if size > 1], default=2))
    tensors = [*module.parameters(), *example.tensors().values(), *module.buffers()]
    floats = {tensor.dtype for tensor in tensors if tensor.is_floating_point() and tensor.element_size() > 1}
    stated = {AUTOCASTS[dtype]} if dtype in AUTOCASTS else set()
    search = options.search if target.probes else "off"
    other_calls = target._recording.left_out if target._recording else ()
    return LoadedModel(
        module=module,
        example=example,
        more_inputs=more,
        axes=axes,
        device=torch.device(device) if device else device_of(module, example),
        training=training,
        autocast_dtype=AUTOCASTS.get(dtype),
        precision=max(floats | stated, key=lambda kind: torch.finfo(kind).eps, default=torch.float32),
        tolerance=target.tolerance,
        probes=search != "off" and not built.has_varied_inputs,
        is_mixed=len(floats) > 1 or dtype in AUTOCASTS,
        search="off" if options.saved_input else search,
        saved_input=options.saved_input,
        valid=target.valid,
        fixed_decisions=target.fixed_decisions,
        loss_on=target.loss_on,
        feedback=feeding(target.feedback, example) if target.feedback else None,
        feedback_calls=options.max_new_tokens,
        sequences=sequences,
        convert=convert,
        requirements=options.require,
        postprocess=target.postprocess,
        outputs=options.outputs,
        has_made_up_inputs=built.has_varied_inputs,
        is_recorded=target._recording is not None,
        left_out=built.generation.unchecked if built.generation else other_calls,
        cast=cast,
        construct=built.construct,
        generation=built.generation,
        notes=[*built.notes, *target._notes],
        seed=options.seed,
        grad_inputs=grad_inputs,
        states_loss=bool(target.tolerance or options.require),
        weights=built.weights,
        samples=built.samples,
        constants_count=built.constants_count,
    )
