"""Making Triton's autotuner launch the config whose turn it is."""

import traceback
from contextlib import ExitStack
from typing import Any
from unittest import mock

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError

from torchparity.backends.candidate.tuning import Tuning

_ONLY_ON_A_GPU = ("num_warps", "num_stages")


def _is_passed_over(error: Exception) -> bool:
    """As the autotuner does with a config that is asserted away, or too large for the GPU."""
    if isinstance(error, OutOfResources | CompileTimeAssertionFailure | PTXASError):
        return True
    return "in _new_static_assert" in "".join(traceback.format_exception(error))  # in the interpreter


def take_turns(stack: ExitStack, tuning: Tuning) -> None:
    """Until the stack is closed. Which config is the fastest depends on the GPU and its load, so each must be right."""
    run = Autotuner.run

    def tuned(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        if len(tuner.configs) == 1:
            return run(tuner, *args, **kwargs)
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        keys = [*tuner.arg_names, *(_ONLY_ON_A_GPU if tuning.is_on_gpu else ())]
        configs: dict[str, Any] = {}
        for config in tuner.prune_configs(kwargs):
            used = (f"{key}={value}" for key, value in config.all_kwargs().items() if key in keys)
            configs.setdefault(", ".join(used), config)

        def launch(name: str) -> Any:
            with mock.patch.object(tuner, "configs", [configs[name]]):
                return run(tuner, *args, **kwargs)

        *first, last = tuning.in_order(tuner.base_fn.__name__, list(configs))
        if tuning.leaves_the_choice:
            return run(tuner, *args, **kwargs)
        for name in first:
            try:
                return launch(name)
            except Exception as error:
                if not _is_passed_over(error):
                    raise
        return launch(last)

    stack.enter_context(mock.patch.object(Autotuner, "run", tuned))
