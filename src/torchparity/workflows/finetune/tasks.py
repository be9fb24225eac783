"""The three tasks, their data sets by short name, and the numbers that a case trains with."""

from dataclasses import dataclass, replace

from pydantic import BaseModel

from torchparity.results.record import Case
from torchparity.workflows.check.settings import AnyBackend
from torchparity.workflows.finetune.options import DEFAULT_SEEDS

TEXT, LANGUAGE, IMAGES = "text_classification", "language_modeling", "cv_classification"
DTYPES, DEFAULT_DTYPES = ("float32", "amp_fp16", "amp_bf16"), ("float32", "amp_fp16")
SMALL_MODEL = "small"
DIGITS, PYTHON_DOCS = "digits", "python-docs"


@dataclass(frozen=True)
class Schedule:
    steps: int
    batch_size: int  # of each process
    learning_rate: float
    seq_len: int = 128
    eval_examples: int = 2000


@dataclass(frozen=True)
class TaskSpec:
    standard_data: str
    built_in_data: str
    small: Schedule  # for the small model, which starts from nothing
    pretrained: Schedule


TASKS = {
    TEXT: TaskSpec("mrpc", PYTHON_DOCS, Schedule(150, 32, 1e-2, seq_len=24), Schedule(690, 16, 2e-5)),
    LANGUAGE: TaskSpec("wikitext", PYTHON_DOCS, Schedule(150, 16, 1e-2, 32, 256), Schedule(300, 8, 5e-5, 128, 500)),
    IMAGES: TaskSpec("beans", DIGITS, Schedule(100, 32, 1e-2), Schedule(200, 16, 5e-5)),
}
# The hub id and configuration behind each short name.
HUB_DATA = {
    "mrpc": ("nyu-mll/glue", "mrpc"),
    "wikitext": ("Salesforce/wikitext", "wikitext-2-raw-v1"),
    "beans": ("AI-Lab-Makerere/beans", None),
}


class Settings(BaseModel):
    backends: dict[str, AnyBackend]
    warm_cache: bool = False


@dataclass(frozen=True)
class Setup:
    """A case's axes, with the defaults filled in."""

    task: str
    model: str
    dataset: str
    schedule: Schedule
    seeds: int = DEFAULT_SEEDS
    text_columns: tuple[str, ...] = ()
    label_column: str | None = None
    encoding: str | None = None

    @classmethod
    def of(cls, case: Case) -> "Setup":
        given = case.variant
        usual = default_schedule(str(given["task"]), case.model)
        schedule = replace(
            usual,
            batch_size=case.batch_size or usual.batch_size,
            learning_rate=float(given.get("learning_rate", usual.learning_rate)),
            **{name: int(given[name]) for name in ("steps", "seq_len", "eval_examples") if name in given},
        )
        return cls(
            str(given["task"]),
            case.model,
            str(given["dataset"]),
            schedule,
            int(given.get("seeds", DEFAULT_SEEDS)),
            tuple(str(given[key]) for key in ("text_column", "second_text_column") if key in given),
            str(given["label_column"]) if "label_column" in given else None,
            str(given["encoding"]) if "encoding" in given else None,
        )


def default_schedule(task: str, model: str) -> Schedule:
    return TASKS[task].small if model == SMALL_MODEL else TASKS[task].pretrained
