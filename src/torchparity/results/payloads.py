"""What only one experiment records: the ``data`` of a result."""

import functools
from typing import Any, Literal, Protocol, Self, cast

from pydantic import BaseModel, ConfigDict


class _Result(Protocol):
    @property
    def data(self) -> "Payload": ...


class Payload(BaseModel):
    """Only the fields that were set are stored. Those of a later release are kept."""

    model_config = ConfigDict(frozen=True, extra="allow")

    @classmethod
    def of(cls, result: _Result | None) -> Self:
        """A result's data, which is empty for a result of another experiment."""
        return cast(Self, result.data if result and cls in type(result.data).__mro__ else _empty(cls))

    def updated(self, other: "Payload") -> Self:
        return self.model_copy(update={name: getattr(other, name) for name in other.model_fields_set})


@functools.cache
def _empty(kind: type[Payload]) -> Any:
    return kind()


class CheckData(Payload):
    batch_size: int | None = None  # of the example
    samples: int | None = None  # packed into the one graph
    file_bytes: int | None = None  # of an existing file, with its weights
    is_candidate: bool | None = None  # The back end is another implementation of the model.
    exports: str | None = None  # the folder of the kept files, relative to the run's


class SweepData(Payload):
    memory_budget_bytes: int | None = None
    largest_batch: int | None = None  # that fits the budget, swept or not
    prediction_allocated: bool = False  # Predicting took real weights.
    predicted_peak_bytes: int | None = None
    breakdown: dict[str, int] = {}  # of the predicted peak, by use
    prediction: Literal["traced", "scaled", "small_run"] | None = None
    predict_only: bool = False  # Only --predict-only kept the point from running.
    measured_peak_bytes: int | None = None
    process_peak_bytes: int | None = None
    latency_ms: float | None = None
    throughput: float | None = None


class TrainingData(Payload):
    curves: dict[str, list[float]] = {}  # the loss at each step, by label
    metrics: dict[str, int | float] = {}  # figures for the report, by label


class AmpData(TrainingData):
    loss_scales: list[float] = []
    skipped_steps: list[int] = []
    dtypes: dict[str, str] = {}
    start_digest: str = ""  # of the first weights and batch
    weights_digest: str = ""  # of the final weights

    @property
    def losses(self) -> list[float]:
        """Of the kernels under test, whose curve comes first."""
        return next(iter(self.curves.values()), [])


class ArmData(BaseModel):
    final: dict[str, list[float]]  # each metric, by seed
    early_gradient_norms: list[list[float]]
    train_first_ms: float
    eval_first_ms: float
    train_steady_ms: float
    eval_steady_ms: float


class FinetuneData(TrainingData):
    arms: dict[str, ArmData] = {}
    break_even_steps: int | None = None  # None for never, and unset where it was not measured
    chance: dict[str, float] = {}
    untrained: dict[str, list[float]] = {}
    early: list[dict[str, int | float | str | None]] = []  # for each seed, how the first steps compare
    differences: dict[str, dict[str, float]] = {}
    schedule: dict[str, int | float] = {}
    notes: list[str] = []


class FuzzFinding(BaseModel):
    """A program that failed, after it was shrunk."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    operators: list[str]
    marks: list[str] = []  # what it needs, such as uint8 or dynamic, and how it shows unless as a wrong value
    aten_operators: list[str] = []
    pairs: list[tuple[str, str]] = []
    error: str = ""  # the type and first words of its exception
    number: int = 0  # of the program that it was shrunk from
    variation: int = 0  # above 0, if that was a variation of the program
    patterns: list[str] = []  # the compiler's rewrites of its graph, if the fault is there before any code is generated
    is_in_graph: bool = False
    is_shrunk: bool = False  # Its shapes were shrunk too, which is done once for each cause.
    count: int = 1
    program: dict[str, Any] = {}


class FuzzRefusal(BaseModel):
    operators: list[str]
    forms: list[str]  # each step, without sizes and constants
    marks: list[str] = []
    error: str


class FuzzData(Payload):
    # Of a part of the search
    generated: int = 0
    checked: int = 0
    steered: int = 0
    varied: int = 0  # of those generated, the variations of an earlier one
    families: dict[str, int] = {}  # how many programs of each were checked
    reached: list[str] = []  # in the compiler, as it reports
    seconds: float = 0.0
    table_size: int = 0
    kind_count: int = 0
    operators: dict[str, int] = {}  # how often each was checked
    pairs: list[str] = []
    kind_pairs: list[str] = []
    findings: list[FuzzFinding] = []
    refusals: list[FuzzRefusal] = []
    # Of one cause
    lines: list[str] = []
    count: int = 0  # of the programs that showed it
    fault_stage: str = ""
    optimization: str = ""
    workaround: str = ""
    is_reproduced: bool | None = None  # by its stand-alone script
    files: dict[str, str] = {}  # relative to the run's folder


PAYLOADS: dict[str, type[Payload]] = {
    "check": CheckData,
    "bench": CheckData,
    "sweep": SweepData,
    "finetune": FinetuneData,
    "amp": AmpData,
    "fuzz": FuzzData,
}
