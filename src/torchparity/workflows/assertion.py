"""The verdict as an assertion, for a project's own tests."""

import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torchparity.backends import registry, user
from torchparity.backends.candidate.backend import Candidate
from torchparity.backends.candidate.building import copy_of
from torchparity.backends.protocol import Backend
from torchparity.backends.registry import DEFAULT_BACKENDS, FILE_FLAGS
from torchparity.check.outcome import Outcome
from torchparity.check.pipeline import run_check
from torchparity.check.workspace import Workspace
from torchparity.common.axes import CANDIDATE, DTYPES, SEARCH_LEVELS, choose
from torchparity.common.errors import UsageError
from torchparity.comparisons.metrics import requirement
from torchparity.hardware import devices, health
from torchparity.models import names
from torchparity.models.case_options import CaseOptions
from torchparity.models.inputs import Inputs
from torchparity.models.loaded import CASTS, as_target, device_of
from torchparity.models.target import Target
from torchparity.results.record import Accuracy, Status
from torchparity.workflows.check import config


def assert_parity(
    module: torch.nn.Module | Target,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backend: str | Backend | Sequence[str | Backend] = DEFAULT_BACKENDS,
    candidate: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] = (),
    dtype: str = "float32",
    training: bool = False,
    dynamic_batch: bool = False,
    search: str = "normal",
    strict: bool = False,
    onnx: str | Path | Sequence[str | Path] = (),
    data: str | Path | Iterable[Any] | Callable[[], Iterable[Any]] | None = None,
    require: str | Sequence[str] = (),
    output: str | Sequence[str] = (),
) -> dict[str, Accuracy]:
    """Raise ``AssertionError`` unless the model passes on each back end, as in ``torchparity check``.

    The check runs in this process, on the device that the model is on. The model's weights, its mode, your
    compiled code, the random generators and torch's precision settings are left as they were, unless the model's
    own forward pass rewrites its weights.

    Args:
        module: The model, or a ``Target`` in place of the first three arguments.
        args: The example's positional arguments.
        kwargs: The example's keyword arguments.
        backend: What ``--backend`` takes, or a ``Backend`` object, or a list of these.
        candidate: Another implementation of the model, in place of the default back ends: a module, or a function
            that is called as the model is, or one that gets a copy of the model or nothing and returns either. It may
            also be what ``--candidate`` takes, or a list of these.
        dtype: What ``--dtype`` takes.
        training: Compare gradients and buffers too. Back ends that cannot train are left out.
        dynamic_batch: Export once, and run at several batch sizes.
        search: How far to look for a failing input: ``"off"``, ``"normal"`` or ``"extreme"``.
        strict: Fail, where it would otherwise warn, if an output, a size or a branch went unchecked.
        onnx: Existing ONNX files to check, in place of the default back ends.
        data: Real inputs: what ``--data`` takes, or inputs like ``more_inputs``, or a function that gives them.
        require: For a lossy model, what ``--require`` takes, such as ``"cosine>=0.98"``.
        output: The outputs that the requirements are about, and that a file must have.

    Returns:
        What was measured, by back end or file. With data, ``quality.metrics`` holds each metric's ``name``,
        ``output``, ``value`` and ``interval``.

    Raises:
        ValueError: The call itself is wrong, such as an unknown back end.

    Example:
        >>> import torch
        >>> from torchparity import assert_parity
        >>> measured = assert_parity(torch.nn.Linear(4, 2), (torch.randn(3, 4),), backend="torchscript-onnx")
        >>> measured["torchscript-onnx"].worst_error < 1
        True
    """
    __tracebackhide__ = True
    wanted: list[Any] = [Path(file) for file in _listed(onnx)]
    wanted += [CANDIDATE + each if isinstance(each, str) else _Given(each) for each in _listed(candidate)]
    wanted += [] if wanted and backend is DEFAULT_BACKENDS else _listed(backend)
    data = list(data) if isinstance(data, Iterator) else data  # It is read once for each back end.
    if isinstance(module, Target) and (kwargs or not isinstance(args, tuple) or args):
        raise ValueError("a Target has its own args and kwargs; put further inputs into its more_inputs")
    try:
        target = as_target(module if isinstance(module, Target) else (module, args, kwargs or {}))
        if (dtype := choose("dtype", dtype, DTYPES)) in CASTS:
            twin = copy_of(target.module, f"to be cast to {dtype}", "cast it and its inputs yourself")
            target = replace(target, module=twin)
        options = CaseOptions(dtype=dtype, training=training, shapes="dynamic_batch" if dynamic_batch else "static")
        options = replace(options, search=choose("search", search, SEARCH_LEVELS), strict=strict)
        options = replace(options, data=data, require=tuple(_listed(require)), outputs=tuple(_listed(output)))
        if options.require and training:
            raise UsageError("require judges a model's outputs in inference, so training does not apply")
        for name in requirement.users_metrics(options.require):
            names.check(name, "metric")
        if isinstance(data, str | Path) and not Path(data).exists() and ":" not in str(data):
            raise UsageError(f"data: there is no file {data}")
        modes = {layer: layer.training for layer in target.module.modules()}
        try:
            with devices.settings_restored(), torch.inference_mode(False), torch.enable_grad():
                outcomes = _numbered([_check(target, one, options) for one in wanted])
        finally:
            for layer, mode in modes.items():
                layer.training = mode
    except UsageError as error:
        raise ValueError(str(error)) from None
    checked = [outcome for outcome in outcomes if outcome[1].status != Status.SKIPPED]
    if not checked:
        raise ValueError("nothing was checked: " + ("no back end given can train" if outcomes else "no back end given"))
    if failed := [(name, outcome) for name, outcome in checked if outcome.status != Status.PASS]:
        lines = [f"  {name}: {outcome.status} at {outcome.stage}: {_told(outcome)}" for name, outcome in failed]
        heading = f"{type(target.module).__name__} does not match eager:"
        raise AssertionError("\n".join([heading, *lines])) from failed[0][1].error
    for name, outcome in checked:
        for what in outcome.accuracy.unchecked if outcome.accuracy else ():
            warnings.warn(f"{name} passed, but {what}", stacklevel=2)
    return {name: outcome.accuracy for name, outcome in checked if outcome.accuracy}


class _Given(NamedTuple):
    candidate: Any


def _numbered(outcomes: list[tuple[str, Outcome]]) -> list[tuple[str, Outcome]]:
    """Several objects may have one name."""
    every = [name for name, _ in outcomes]
    return [
        (f"{name} {every[: index + 1].count(name)}" if every.count(name) > 1 else name, outcome)
        for index, (name, outcome) in enumerate(outcomes)
    ]


def _told(outcome: Outcome) -> str:
    advice = outcome.cause.advice if outcome.cause else None
    return f"{outcome.detail}. {advice}" if advice else outcome.detail


def _listed(value: Any) -> list[Any]:
    is_several = isinstance(value, list | tuple) and not hasattr(value, "prepare")  # A back end may be a named tuple.
    return list(value) if is_several else [value]


def _kept_folder() -> Path:
    return Path(tempfile.mkdtemp(prefix="torchparity-input-"))


def _check(target: Target, wanted: Any, options: CaseOptions) -> tuple[str, Outcome]:
    if is_named := isinstance(wanted, str | Path):
        known = config.read()
        named = (
            known.backend(wanted) if isinstance(wanted, str) else registry.create(FILE_FLAGS["onnx"], file=str(wanted))
        )
        example = Inputs.of(target.module, target.args, target.kwargs)
        registry.preflight(named, device_of(target.module, example), list(known.backends))
        backend = named.resolve()
    else:
        backend = Candidate.of(wanted.candidate) if isinstance(wanted, _Given) else user.adopt(wanted)
    with tempfile.TemporaryDirectory(prefix="torchparity-") as folder:
        workspace = Workspace(Path(folder), torch.get_num_threads(), shares_process=True, saved_inputs=_kept_folder)
        outcome = run_check(target, backend, options, workspace)
    if lost := health.why_lost():
        raise AssertionError(f"{backend.base}: {lost}. `torchparity check` names the input") from outcome.error
    if outcome.status == Status.MODEL_FAIL_TO_LOAD and outcome.error:  # The call itself is wrong.
        raise outcome.error
    return str(wanted) if is_named else backend.base, outcome
