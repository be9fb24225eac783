"""The verdict as an assertion, for a project's own tests."""

import copy
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from torchparity.axes import DTYPES, choose
from torchparity.backends import registry, trial
from torchparity.backends.base import Backend
from torchparity.backends.spec import DEFAULT_BACKENDS, BackendSpec
from torchparity.errors import UsageError
from torchparity.experiments.parity import config
from torchparity.measure import devices
from torchparity.models import subject as subjects
from torchparity.models.target import Target
from torchparity.results.failure import CaseFailed, Steps
from torchparity.results.record import Status
from torchparity.verdict import reference as references


def assert_parity(
    module: torch.nn.Module | Target,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backend: str | Backend | Sequence[str | Backend] = DEFAULT_BACKENDS,
    dtype: str = "float32",
    training: bool = False,
    dynamic_batch: bool = False,
) -> None:
    """Raise ``AssertionError`` unless the model passes on each back end, as in ``torchparity check``.

    The check runs in this process, on the device that the model is on. The model's weights, its mode,
    the random generators and torch's precision settings are left as they were, unless the model's
    own forward pass rewrites its weights.

    Args:
        module: The model, or a ``Target`` in place of the first three arguments.
        args: The example's positional arguments.
        kwargs: The example's keyword arguments.
        backend: What ``--backend`` takes, or a ``Backend`` object, or a list of these.
        dtype: What ``--dtype`` takes.
        training: Compare gradients and buffers too. Back ends that cannot train are left out.
        dynamic_batch: Export once, and run at several batch sizes.

    Raises:
        ValueError: The call itself is wrong, such as an unknown back end.

    Example:
        >>> import torch
        >>> from torchparity import assert_parity
        >>> assert_parity(torch.nn.Linear(4, 2), (torch.randn(3, 4),), backend="torchscript-onnx")
    """
    __tracebackhide__ = True
    wanted = list(backend) if isinstance(backend, list | tuple) else [backend]
    if isinstance(module, Target) and (kwargs or not isinstance(args, tuple) or args):
        raise ValueError("a Target has its own args and kwargs; put further inputs into its more_inputs")
    try:
        target = subjects.as_target(module if isinstance(module, Target) else (module, args, kwargs or {}))
        if (dtype := choose("dtype", dtype, DTYPES)) in subjects.CASTS:
            target = replace(target, module=copy.deepcopy(target.module))
        modes = {layer: layer.training for layer in target.module.modules()}
        try:
            with devices.settings_restored(), torch.inference_mode(False), torch.enable_grad():
                outcomes = [_try(target, one, dtype, training, dynamic_batch) for one in wanted]
        finally:
            for layer, mode in modes.items():
                layer.training = mode
    except UsageError as error:
        raise ValueError(str(error)) from None
    checked = [outcome for outcome in outcomes if outcome[1].status != Status.SKIPPED]
    if not checked:
        raise ValueError("nothing was checked: " + ("no back end given can train" if outcomes else "no back end given"))
    if failed := [(name, outcome) for name, outcome in checked if outcome.status != Status.PASS]:
        lines = [f"  {name}: {outcome.status} at {outcome.stage}: {outcome.detail}" for name, outcome in failed]
        raise AssertionError("\n".join([f"{type(target.module).__name__} does not match eager:", *lines]))


def _try(target: Target, wanted: Any, dtype: str, training: bool, dynamic_batch: bool) -> tuple[str, trial.Trial]:
    name = wanted if isinstance(wanted, str) else getattr(wanted, "__name__", type(wanted).__name__)
    spec = config.read().backend(name) if isinstance(wanted, str) else BackendSpec(base=name)
    if spec.tolerance:
        target = spec.tolerance.applied_to(target)
    subject = subjects.prepare(
        target, dtype=dtype, training=training, dynamic_batch=dynamic_batch, precision=spec.precision
    )
    if isinstance(wanted, str):
        registry.check(spec, subject.device)
        backend = registry.create(spec, lossy=bool(target.tolerance))
    else:
        backend = registry.adopt(wanted, spec)
    steps = Steps()
    if training and (reason := trial.cannot_train(backend)):
        return name, trial.Trial(Status.SKIPPED, steps.current, reason)
    try:
        reference = references.build(subject, steps)
    except CaseFailed as failure:
        return name, trial.Trial(failure.status, failure.stage, failure.detail)
    with tempfile.TemporaryDirectory(prefix="torchparity-") as folder:
        return name, trial.attempt(backend, reference, steps, threads=torch.get_num_threads(), folder=Path(folder))
