"""From the flags of ``finetune`` to its jobs. A case is one task, dtype and back end, with all its seeds."""

import importlib.util
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from torchparity.backends.base import BaseBackend
from torchparity.backends.registry import DEFAULT_COMPILER
from torchparity.common.axes import choose
from torchparity.common.errors import UsageError, nearest, unknown
from torchparity.common.files import digest
from torchparity.common.flags import parse_devices
from torchparity.data import images
from torchparity.data.text import check_encoding
from torchparity.results.record import Case
from torchparity.runner.jobs import Experiment, Job
from torchparity.workflows.check import config
from torchparity.workflows.finetune import tasks
from torchparity.workflows.finetune.options import FinetuneOptions
from torchparity.workflows.finetune.tasks import HUB_DATA, SMALL_MODEL, TASKS, Settings

_WORKER = "torchparity.workflows.finetune.worker"
_FILE_NAME = re.compile(r"^[~./]|\.(csv|tsv|jsonl?|ndjson|txt|md|parquet|xlsx?|zip|gz)$|/.*/|/$", re.IGNORECASE)
_SMALL_MEMORY, _PRETRAINED_MEMORY = 2**30, 6 * 2**30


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


def _tasks(options: FinetuneOptions) -> list[str]:
    fitting = _tasks_of_named_data(options.dataset)
    chosen = [choose("task", text.replace("-", "_"), TASKS) for text in options.task]
    if not chosen and not fitting and (options.dataset or options.model not in (None, SMALL_MODEL)):
        raise UsageError(f"--model and --dataset need --task: {', '.join(TASKS)}")
    if fitting and (misfits := [task for task in chosen if task not in fitting]):
        raise UsageError(f"{options.dataset} is data for {' and '.join(fitting)}, not for {misfits[0]}")
    return list(dict.fromkeys(chosen or fitting or TASKS))


def _check(options: FinetuneOptions, backends: dict[str, BaseBackend]) -> None:
    if options.learning_rate is not None and not 0 < options.learning_rate < math.inf:
        raise UsageError(f"--learning-rate takes a number above 0, not {options.learning_rate}")
    if len(options.text_column) > 2:
        raise UsageError("--text-column can be given twice at most, for a pair of texts")
    if options.given("text_column", "label_column", "encoding") and not options.dataset:
        raise UsageError("--text-column, --label-column and --encoding need --dataset")
    check_encoding(options.encoding)
    for name, backend in backends.items():
        if not backend.supports_training:
            raise UsageError(f"{name} runs inference only; finetune takes back ends of torch.compile")
    for dtype in options.dtype:
        if dtype.strip().lower() in ("float16", "bfloat16"):
            raise UsageError(
                f"finetune keeps weights in float32, so --dtype takes {', '.join(tasks.DTYPES)}; "
                f"`torchparity amp` trains in pure {dtype}"
            )


def _cases(options: FinetuneOptions, backends: Iterable[str], device: str, nproc: int) -> Iterator[Case]:
    model = options.model or SMALL_MODEL
    dtypes = dict.fromkeys(choose("dtype", text, tasks.DTYPES) for text in options.dtype or tasks.DEFAULT_DTYPES)
    optional = options.given("steps", "learning_rate", "seq_len", "eval_examples", "label_column", "encoding", "seeds")
    optional |= zip(("text_column", "second_text_column"), options.text_column, strict=False)
    optional |= {"nproc": nproc} if nproc > 1 else {}
    for task, dtype, backend in itertools.product(_tasks(options), dtypes, backends):
        usual = TASKS[task].built_in_data if model == SMALL_MODEL else TASKS[task].standard_data
        yield Case(
            experiment="finetune",
            model=model,
            backend=backend,
            mode="training",
            dtype=dtype,
            device=device,
            batch_size=options.batch_size or tasks.default_schedule(task, model).batch_size,
            variant={"task": task, "dataset": options.dataset or usual, **optional},
        )


def experiment(options: FinetuneOptions, nproc: int = 1) -> Experiment:
    options = replace(options, model=options.model and options.model.removeprefix("hf:"))
    known, (device, gpus) = config.read(), parse_devices(options.device)
    backends = {name: known.backend(name) for name in options.backend or [DEFAULT_COMPILER]}
    _check(options, backends)
    cases, sources = list(_cases(options, backends, device, nproc)), dict[str, str]()
    for backend in backends.values():
        backend.validate_for(device)
        sources |= backend.sources()
    for name in filter(None, (options.model, options.dataset)):
        if path := local_path(name):
            is_pictures = path.is_dir() and name == options.dataset and cases[0].variant["task"] == tasks.IMAGES
            sources[name] = images.listing_digest(path) if is_pictures else digest(path)
    is_small = cases[0].model == SMALL_MODEL
    preload = [_WORKER, *(module for backend in backends.values() for module in backend.preload)]
    preload += [] if is_small else ["torchparity.workflows.finetune.pretrained", "transformers.modeling_utils"]
    return Experiment(
        name="finetune",
        jobs=[
            Job((case,), 1 if case.dtype == "float32" else 2, _SMALL_MEMORY if is_small else _PRETRAINED_MEMORY)
            for case in cases
        ],
        worker=f"{_WORKER}:run",
        preflight=f"{_WORKER}:preflight",
        preload=preload,
        settings=Settings(backends=backends, warm_cache=options.warm_cache).model_dump(
            mode="json", exclude_defaults=True
        ),
        sources=sources,
        repeat=lambda case: ["finetune", *_narrowed(options, case, gpus).flags()],
        accelerators=gpus,
        seed=1,
    )


def _narrowed(options: FinetuneOptions, case: Case, gpus: list[str]) -> FinetuneOptions:
    return replace(
        options, task=[str(case.variant["task"])], backend=[case.backend], dtype=[case.dtype], device=gpus[:1]
    )
