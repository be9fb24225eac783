"""From a planned case to the subject that it is about."""

from collections.abc import Iterable
from dataclasses import replace

from torchparity.experiments.parity.plan import default_batch_size
from torchparity.experiments.parity.settings import Settings
from torchparity.models import catalogue, loading, subject
from torchparity.models.recipe import Recipe
from torchparity.models.subject import Subject
from torchparity.models.target import Target
from torchparity.results.failure import CaseFailed
from torchparity.results.record import Case, Stage, Status

# The float32 weights and their float64 copy; in training also the gradients of both, and the step's copy.
_LEAST_BYTES_PER_PARAMETER = {"inference": 12, "training": 36}


def recipe_for(case: Case) -> Recipe:
    return Recipe(
        batch_size=case.batch_size or default_batch_size(case.mode, case.shapes),
        seq_len=int(case.variant.get("seq_len", 0)) or None,
        training=case.mode == "training",
        shapes=case.shapes,
        reduced="reduced" in case.variant,
        pretrained="pretrained" in case.variant,
        seed=int(case.variant.get("seed", 0)),
    )


def refuse_if_too_large(case: Case, settings: Settings, free_bytes: int) -> None:
    """Tell from the number of parameters, before any is allocated, that a model cannot fit."""
    entry, recipe = loading.locate(
        case.model if case.suite else settings.target(case.model).target, case.suite, recipe_for(case)
    )
    if entry is None or (recipe.pretrained and not case.suite):
        return
    recorded = catalogue.cost(case.suite or "", case.model, recipe.reduced).parameters
    parameters = recorded or loading.count_parameters(entry, recipe)
    needed = parameters * (_LEAST_BYTES_PER_PARAMETER[case.mode] if case.device == "cpu" else 4)
    if needed > free_bytes:
        raise CaseFailed(
            Status.OOM,
            Stage.PLAN,
            f"not built: checking {parameters / 1e9:.2f} billion parameters takes at least {needed / 2**30:.0f} GiB, "
            f"and {free_bytes / 2**30:.0f} GiB are free"
            + ("" if recipe.reduced else "; --reduced builds fewer layers"),
        )


def load(case: Case, settings: Settings, device: str, backends: Iterable[str] = ()) -> Subject:
    """The subject that ``backends`` will share."""
    spec = settings.target(case.model)
    files = {settings.backends[name].file for name in backends}
    wanted = frozenset(name for file in files if file for name in _input_names(file))
    recipe = replace(recipe_for(case), wanted_inputs=wanted)
    built = loading.load(case.model if case.suite else spec.target, case.suite, recipe)
    return replace(prepare(spec.applied_to(built.target), case, settings, device), weights=built.weights)


def _input_names(file: str) -> list[str]:
    import onnx  # A run without an ONNX back end has not imported it.

    try:
        return [value.name for value in onnx.load(file, load_external_data=False).graph.input]
    except Exception:  # The runtime is the judge of the file, and says what is wrong with it.
        return []


def prepare(target: Target, case: Case, settings: Settings, device: str) -> Subject:
    backend = settings.backends[case.backend]
    if backend.tolerance:
        target = backend.tolerance.applied_to(target)
    return subject.prepare(
        target,
        dtype=case.dtype,
        device=device,
        training=case.mode == "training",
        dynamic_batch=case.shapes != "static",
        channels_last="channels_last" in case.variant,
        precision=backend.precision,
        seed=int(case.variant.get("seed", 0)),
    )
