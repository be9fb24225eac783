"""From the flags of ``finetune`` to its jobs. A case is one task, dtype and back end, with all its seeds."""

import importlib.util
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchparity.axes import choose
from torchparity.backends.spec import BackendSpec, sources_of
from torchparity.errors import UsageError, nearest, unknown
from torchparity.experiments.finetune import tasks
from torchparity.experiments.finetune.tasks import DEFAULT_SEEDS, HUB_DATA, SMALL_MODEL, TASKS, Settings
from torchparity.experiments.training import images
from torchparity.files import digest
from torchparity.results.record import Case
from torchparity.runner.jobs import Experiment, Job, as_flags

_WORKER = "torchparity.experiments.finetune.worker"
_FILE_NAME = re.compile(r"^[~./]|\.(csv|tsv|jsonl?|ndjson|txt|md|parquet|xlsx?|zip|gz)$|/.*/|/$", re.IGNORECASE)
_NUMBERS = ("steps", "learning_rate", "seq_len", "eval_examples")
_SMALL_MEMORY, _PRETRAINED_MEMORY = 2**30, 6 * 2**30


@dataclass(frozen=True, kw_only=True)
class Choice:
    tasks: Sequence[str] = ()
    model: str | None = None
    dataset: str | None = None
    backends: dict[str, BackendSpec]
    dtypes: Sequence[str] = ()
    device: str = "cpu"
    cards: Sequence[str] = ()
    seeds: int = DEFAULT_SEEDS
    steps: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    seq_len: int | None = None
    eval_examples: int | None = None
    text_columns: Sequence[str] = ()
    label_column: str | None = None
    warm_cache: bool = False
    nproc: int = 1


def require_extra() -> None:
    for module, package in (("accelerate", "accelerate"), ("datasets", "datasets"), ("sklearn", "scikit-learn")):
        if importlib.util.find_spec(module) is None:
            raise UsageError(
                f"finetune needs {package}, which is not installed; it comes with the extra `train`, "
                "as in pip install '.[train]' in torchparity's checkout"
            )


def local_path(name: str) -> Path | None:
    """The file or folder that a model or data set stands for. ``./mrpc`` is a path, and ``mrpc`` never is."""
    if name in (*HUB_DATA, SMALL_MODEL, tasks.DIGITS, tasks.PYTHON_DOCS):
        return None
    path = Path(name).expanduser()
    if path.exists():
        return path
    if _FILE_NAME.search(name):
        siblings = [str(sibling) for sibling in path.parent.glob("*")]
        raise unknown("file or folder", name, siblings if nearest(name, siblings) else [])
    return None


def _tasks_of_named_data(dataset: str | None) -> list[str]:
    return [task for task, spec in TASKS.items() if dataset in (spec.standard_data, spec.built_in_data)]


def _tasks(choice: Choice) -> list[str]:
    fitting = _tasks_of_named_data(choice.dataset)
    chosen = [choose("task", text.replace("-", "_"), TASKS) for text in choice.tasks]
    if not chosen and not fitting and (choice.dataset or choice.model not in (None, SMALL_MODEL)):
        raise UsageError(f"--model and --dataset need --task: {', '.join(TASKS)}")
    if fitting and (misfits := [task for task in chosen if task not in fitting]):
        raise UsageError(f"{choice.dataset} is data for {' and '.join(fitting)}, not for {misfits[0]}")
    return list(dict.fromkeys(chosen or fitting or TASKS))


def _check(choice: Choice) -> None:
    if choice.learning_rate is not None and not 0 < choice.learning_rate < math.inf:
        raise UsageError(f"--learning-rate takes a number above 0, not {choice.learning_rate}")
    if len(choice.text_columns) > 2:
        raise UsageError("--text-column can be given twice at most, for a pair of texts")
    if (choice.text_columns or choice.label_column) and not choice.dataset:
        raise UsageError("--text-column and --label-column need --dataset")
    for name, spec in choice.backends.items():
        if spec.is_onnx:
            raise UsageError(f"{name} runs inference only; finetune takes back ends of torch.compile")
    for text in choice.dtypes:
        if text.strip().lower() in ("float16", "bfloat16"):
            raise UsageError(
                f"finetune keeps weights in float32, so --dtype takes {', '.join(tasks.DTYPES)}; "
                f"`torchparity amp` trains in pure {text}"
            )


def _cases(choice: Choice) -> Iterator[Case]:
    model = choice.model or SMALL_MODEL
    dtypes = dict.fromkeys(choose("dtype", text, tasks.DTYPES) for text in choice.dtypes or tasks.DEFAULT_DTYPES)
    optional = {name: getattr(choice, name) for name in (*_NUMBERS, "label_column") if getattr(choice, name)}
    optional |= zip(("text_column", "second_text_column"), choice.text_columns, strict=False)
    optional |= {"seeds": choice.seeds} if choice.seeds != DEFAULT_SEEDS else {}
    optional |= {"nproc": choice.nproc} if choice.nproc > 1 else {}
    for task, dtype, backend in itertools.product(_tasks(choice), dtypes, choice.backends):
        usual = TASKS[task].built_in_data if model == SMALL_MODEL else TASKS[task].standard_data
        yield Case(
            experiment="finetune",
            model=model,
            backend=backend,
            mode="training",
            dtype=dtype,
            device=choice.device,
            batch_size=choice.batch_size or tasks.default_schedule(task, model).batch_size,
            variant={"task": task, "dataset": choice.dataset or usual, **optional},
        )


def experiment(choice: Choice) -> Experiment:
    _check(choice)
    cases = list(_cases(choice))
    sources = sources_of(choice.backends.values())
    for name in filter(None, (choice.model, choice.dataset)):
        if path := local_path(name):
            is_pictures = path.is_dir() and name == choice.dataset and cases[0].variant["task"] == tasks.IMAGES
            sources[name] = images.listing_digest(path) if is_pictures else digest(path)
    is_small = cases[0].model == SMALL_MODEL
    preload = [_WORKER, *(module for spec in choice.backends.values() for module in spec.preload())]
    preload += [] if is_small else ["torchparity.experiments.finetune.pretrained", "transformers.modeling_utils"]
    return Experiment(
        name="finetune",
        jobs=[
            Job((case,), 1 if case.dtype == "float32" else 2, _SMALL_MEMORY if is_small else _PRETRAINED_MEMORY)
            for case in cases
        ],
        worker=f"{_WORKER}:run",
        preflight=f"{_WORKER}:preflight",
        preload=list(dict.fromkeys(preload)),
        settings=Settings(backends=choice.backends, warm_cache=choice.warm_cache).model_dump(
            mode="json", exclude_defaults=True
        ),
        sources=sources,
        repeat=lambda case: _arguments(case, choice),
        cards=choice.cards,
        seed=1,
    )


def _arguments(case: Case, choice: Choice) -> list[str]:
    given = [
        *((key.removeprefix("second_"), value) for key, value in case.variant.items() if key != "nproc"),
        ("model", choice.model),
        ("backend", case.backend),
        ("dtype", case.dtype),
        ("batch_size", choice.batch_size),
        ("device", choice.cards[0] if choice.cards else None),
    ]
    return ["finetune", *as_flags(given)]
