"""A planned case and its one result: the lines of ``results.jsonl``."""

from enum import StrEnum
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_serializer, field_validator, model_validator

from torchparity.common.axes import Mode, Scenario, Shapes
from torchparity.results import signature
from torchparity.results.payloads import PAYLOADS, Payload

SCHEMA = 1
_MOST_CONTENTION = 0.2


class Status(StrEnum):
    PASS = "pass"
    FAIL_ACCURACY = "fail_accuracy"
    FAIL_TO_RUN = "fail_to_run"
    CRASH = "crash"
    OOM = "OOM"
    TIMEOUT = "timeout"
    MODEL_FAIL_TO_LOAD = "model_fail_to_load"
    EAGER_FAIL_TO_RUN = "eager_fail_to_run"
    EAGER_TWO_RUNS_DIFFER = "eager_two_runs_differ"
    INCONCLUSIVE = "inconclusive"
    SKIPPED = "skipped"
    PREDICTED = "predicted"

    @property
    def is_failure(self) -> bool:
        return self not in _NO_FAILURES


_NO_FAILURES = (Status.PASS, Status.SKIPPED, Status.PREDICTED)


class Stage(StrEnum):
    """The step at which a case ended."""

    PLAN = "plan"
    LOAD = "load"
    PREDICT = "predict"
    EAGER = "eager"
    REFERENCE = "reference"
    EXPORT = "export"
    SESSION = "session"
    COMPILE = "compile"
    RUN = "run"
    TRAIN = "train"
    COMPARE = "compare"
    TIMING = "timing"


class Record(BaseModel):
    """Base of everything stored: immutable, and with NaN and infinities kept as JSON strings."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings", serialize_by_alias=True)


class Case(Record):
    """One point of a plan."""

    case_id: str = ""
    experiment: str
    suite: str | None = None
    model: str
    backend: str
    scenario: Scenario = "accuracy"
    mode: Mode = "inference"
    dtype: str = "float32"
    device: str = "cpu"
    batch_size: int | None = None
    shapes: Shapes = "static"
    # Further axes, left out when at their default so that a new axis changes no existing id.
    variant: dict[str, bool | int | float | str] = {}

    @model_validator(mode="after")
    def _name(self) -> "Case":
        if not self.case_id:
            head = [self.suite or self.experiment, self.model, self.backend, self.scenario]
            parts = [*head, self.mode, self.dtype, self.device, *self.qualifiers]
            object.__setattr__(self, "case_id", "/".join(parts))
        return self

    @property
    def qualifiers(self) -> list[str]:
        """The optional axes that are set, as they are spelt in the case id."""
        parts = [] if self.batch_size is None else [f"batch={self.batch_size}"]
        if self.shapes != "static":
            parts.append(self.shapes)
        if self.variant:
            parts += [k if v is True else f"{k}={v}" for k, v in sorted(self.variant.items())]
        return parts

    def result(self, status: Status, stage: Stage, detail: str = "", **more: Any) -> "Result":
        axes = {name: getattr(self, name) for name in Case.model_fields}
        return Result(**axes, status=status, stage=stage, detail=detail, **more)


class Activity(NamedTuple):
    """Where a running case is."""

    case: Case
    stage: Stage
    context: str
    seconds: float
    inputs: tuple[int, int] = (0, 0)  # the number of the one that is being checked, and how many are known


class OutputSample(Record):
    """A few reference values of one output, for ``compare`` to compare with another run's."""

    name: str
    shape: list[int]
    values: list[float]
    bound: float


class Metric(Record):
    """A mean over examples, with its confidence interval."""

    name: str
    output: str
    value: float
    interval: tuple[float, float]
    requirements: dict[str, bool | None] = {}  # whether each is met; None where the interval does not decide it


class WorstExample(Record):
    where: str
    value: float
    text: str = ""
    picture: str = ""  # a small JPEG in base 64


class Quality(Record):
    """How close a back end is to eager on real data."""

    examples: int
    metrics: list[Metric] = []
    worst: list[WorstExample] = []  # by the first metric


class Accuracy(Record):
    """What the verdict looked at, and how sensitive it was."""

    reference: str  # "float64", or "eager" with the reason in `notes`
    inputs: list[str]
    dropped_inputs: dict[str, str] = {}
    outputs: int
    blind_outputs: list[str] = []
    sensitivity: float | None = None  # smallest error caught, as a share of the output's largest value
    least_sensitive_part: str | None = None  # an output, or one of its rows or columns, such as "out[:, 4]"
    part_sensitivity: float | None = None  # the same for that part, as a share of its own largest value
    gradient_sensitivity: float | None = None  # the median of the same over the gradients
    worst_error: float | None = None  # as a multiple of the allowed error; above 1 fails
    failed_output: str | None = None
    failed_input: str | None = None
    dynamic_axes: dict[str, list[int]] = {}
    precision: str = "float32"
    headroom: float | None = None  # the largest float16 over the largest activation on the user's own inputs
    tolerance: float | None = None
    tolerance_reason: str | None = None
    fingerprint: str = ""  # of the weights and the example input
    sample: list[OutputSample] = []
    notes: list[str] = []
    unchecked: list[str] = []  # what was left out; --strict makes the case inconclusive for it
    searched: int = 0  # further inputs that the search tried, beyond `inputs`
    saved_input: str | None = None  # the file of a generated input that failed
    step_errors: dict[str, list[float]] = {}  # by input, the worst error at each step or call, as in `worst_error`
    quality: Quality | None = None


class CauseKind(StrEnum):
    WRONG_OUTPUT = "wrong_output"
    NOT_CHECKED = "not_checked"
    ERROR = "error"
    NO_GRAPH = "no_graph"  # Nothing was compiled, so only eager ran.
    EAGER_FALLBACK = "eager_fallback"
    CRASH = "crash"
    MACHINE = "machine"  # The worker was killed from outside, or the system ran out of something.


class Cause(Record):
    """Why a case failed, for code to read. ``detail`` says the same to people."""

    kind: CauseKind
    error_type: str = ""  # the class of the innermost exception
    message: str = ""  # that exception's own text
    lacking: str = ""  # what the back end lacks, if the error says that an operator is unsupported
    outputs: list[str] = []  # those that differ
    differences: dict[str, str] = {}  # how they differ, on any input: a kind of difference, or the error's size
    other_errors: list[str] = []  # the signatures of errors on further inputs or samples
    on_generated_input: bool = False  # Torchparity made the input on which the error was raised.
    finding: str = ""  # the detail without the advice at its end, where it has any
    advice: str | None = None  # what to do; None where the general advice for the status holds

    @property
    def errors(self) -> list[str]:
        own = self.lacking or signature.of_error(self.error_type or self.kind, self.message)
        if self.on_generated_input:
            own += signature.ON_GENERATED
        return [*([] if self.kind in (CauseKind.WRONG_OUTPUT, CauseKind.NOT_CHECKED) else [own]), *self.other_errors]

    @property
    def signature(self) -> str:
        return signature.join(self.differences, self.errors)

    @property
    def gist(self) -> tuple[str, ...]:
        """The error's type and first words, which do not change with the names and sizes in a graph.

        Example:
            >>> Cause(kind="error", error_type="KeyError", message="12 values (a, b) of /x/Add_1 are gone").gist
            ('error', 'KeyError', 'values', 'of', 'are')
        """
        return self.kind.value, self.error_type, *signature.words(self.message)[:3]


class Compilation(Record):
    seconds: float
    stats: dict[str, int] = {}
    aten_calls: list[str] | None = None  # the operators that inductor generated no code for; None for other back ends


class Estimate(Record):
    value: float
    interval: tuple[float, float] | None = None


class GenerationSpeed(Record):
    first_token_ms: Estimate
    tokens_per_second: Estimate | None = None  # after the first, of one sequence


class Performance(Record):
    """Latencies are medians of the raw samples. Sample ``i`` of both sides was taken in one round.

    Timings that other programs disturbed give no speed-up.
    """

    threads: int
    eager_samples_ms: list[float] = []
    backend_samples_ms: list[float] = []
    eager_ms: float | None = None
    backend_ms: float | None = None
    speedup: float | None = None
    speedup_interval: tuple[float, float] | None = None
    eager_peak_bytes: int | None = None
    backend_peak_bytes: int | None = None
    contention: float | None = None  # the share of their time that the timed threads waited for a core
    software_driver: bool = False  # The back end is meant for a GPU, and ran on the CPU.
    turns: str | None = None  # the same in two runs whose rounds were timed in turns
    eager_generation: GenerationSpeed | None = None
    backend_generation: GenerationSpeed | None = None

    @property
    def disturbed(self) -> bool:
        return (self.contention or 0) > _MOST_CONTENTION


class Result(Case):
    schema_version: int = Field(default=SCHEMA, alias="schema")
    status: Status
    stage: Stage
    detail: str = ""
    cause: Cause | None = None
    repeat: str = ""  # the command that runs this case alone
    explain: str = ""  # the command that locates the fault
    log: str | None = None  # relative to the run's folder
    seconds: float = 0.0
    cpu_seconds: float = 0.0  # unlike `seconds`, the same on a busy machine as on an idle one
    card: str | None = None  # the GPU that it ran on
    weights: str | None = None  # "seeded", "pretrained" or "user"
    sources: dict[str, str] = {}  # hashes of what ran: the model's weights, the user's modules and the files they read
    imported: bool = False
    accuracy: Accuracy | None = None
    compilation: Compilation | None = None
    performance: Performance | None = None
    data: Payload = Field(default={}, validate_default=True)

    @field_validator("data", mode="before")
    @classmethod
    def _typed(cls, data: Any, info: ValidationInfo) -> Payload:
        return PAYLOADS.get(info.data.get("experiment", ""), Payload).model_validate(data)

    @field_serializer("data")
    def _as_set(self, data: Payload) -> dict[str, Any]:
        return data.model_dump(exclude_unset=True)

    @field_validator("detail")
    @classmethod
    def _storable(cls, text: str) -> str:
        return text.encode(errors="backslashreplace").decode()

    @property
    def is_unsupported(self) -> bool:
        return self.cause is not None and bool(self.cause.lacking)

    @property
    def graph_breaks(self) -> int | None:
        return self.compilation.stats.get("graph_breaks") if self.compilation else None
