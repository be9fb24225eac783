"""Runs of ``finetune`` and ``amp`` on the terminal."""

import itertools
import statistics
from collections.abc import Iterator

from torchparity.report import cases
from torchparity.report.terminal import MAX_ROWS, say, status_text, table
from torchparity.results.gate import Gate
from torchparity.results.payloads import AmpData, FinetuneData
from torchparity.results.record import Result, Status
from torchparity.results.store import Run

_SHORT_DTYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


def _number(value: float | None, form: str = ".4g") -> str:
    return "" if value is None else format(value, form)


def _milliseconds(value: float | None) -> str:
    return _number(value, ".3g" if value is None or value < 100 else ".0f")


def _over_seeds(numbers: list[float]) -> str:
    mean = sum(numbers) / len(numbers)
    spread = len(numbers) > 1 and abs(mean) < float("inf")
    return f"{mean:.4g}" + (f" ± {statistics.stdev(numbers):.2g}" if spread else "")


def _arm_rows(result: Result, gate: Gate, metrics: list[str]) -> Iterator[list[object]]:
    status = status_text(result.status, result.case_id in gate.known_failures)
    for side, name in (("eager", "eager"), ("compiled", result.backend)):
        arm = FinetuneData.of(result).arms.get(side)
        row: list[object] = [result.dtype, name, status if side == "compiled" else ""]
        row += [_over_seeds(arm.final[metric]) if arm else "" for metric in metrics]
        for phase in ("train", "eval"):
            times = (_milliseconds(getattr(arm, f"{phase}_{which}_ms", None)) for which in ("first", "steady"))
            row += times
        if arm or side == "compiled":
            yield [*row, _break_even(result) if side == "compiled" else ""]


def _break_even(result: Result) -> str:
    if "break_even_steps" not in result.data.model_fields_set:
        return ""
    steps = FinetuneData.of(result).break_even_steps
    timed, doubtful = result.performance, False
    if timed and timed.speedup_interval and timed.eager_ms and timed.backend_ms:
        low, high = timed.speedup_interval
        # The steps come from the two medians, which a few slow rounds can put outside the rounds' own interval.
        doubtful = low <= 1 <= high or not low <= timed.eager_ms / timed.backend_ms <= high
    return ("never" if steps is None else f"{steps:,} steps") + (" (within noise)" if doubtful else "")


def show_finetune(run: Run, gate: Gate) -> None:
    """For each task, a row for each arm."""
    for task, group in itertools.groupby(run.results, key=lambda result: result.variant.get("task")):
        results = list(group)
        facts = next((data for data in map(FinetuneData.of, results) if data.arms), FinetuneData())
        metrics = list(facts.chance)
        say()
        say(f"{task}: {results[0].model} on {results[0].variant.get('dataset')}", "bold")
        for note in facts.notes:
            say(note, "dim")
        headers = ["dtype", "back end", "status", *metrics, "first training step ms", "later steps ms"]
        headers += ["first evaluation ms", "later ones ms", "compiling pays off after"]
        table(headers, [row for result in results for row in _arm_rows(result, gate, metrics)], left=3)
        if facts.arms:
            chance = ", ".join(f"{name} {_number(value)}" for name, value in facts.chance.items())
            before = ", ".join(f"{name} {_over_seeds(facts.untrained[name])}" for name in metrics)
            say(f"chance: {chance}; before training: {before}; ± is the standard deviation over seeds", "dim")
        for result in results:
            if result.status == Status.PASS:
                say(f"{result.dtype}, {result.backend}: {result.detail}", "dim")
        _warn_if_busy(results)


def _warn_if_busy(results: list[Result]) -> None:
    if busy := sum(bool(result.performance and result.performance.disturbed) for result in results):
        say(f"in {busy} of {len(results)} cases, {cases.BUSY}", "dim")


def _amp_row(result: Result, gate: Gate, show_dtype: bool) -> list[object]:
    data = AmpData.of(result)
    row: list[object] = [result.variant.get(axis) for axis in ("opt_level", "loss_scale", "keep_batchnorm_fp32")]
    row += [result.backend, result.dtype if show_dtype else ""]
    row += [status_text(result.status, result.case_id in gate.known_failures)]
    seen = (
        [data.dtypes.get(part, "-") for part in ("weights", "batchnorm", "activations", "updates")]
        if data.dtypes
        else []
    )
    row += [
        " ".join(_SHORT_DTYPES.get(name, name) for name in seen),
        _number(data.losses[-1] if data.losses else None, ".6f"),
    ]
    return [*row, len(data.skipped_steps) or "", _number(data.metrics.get("images per second"), ".1f")]


def show_amp(run: Run, gate: Gate) -> None:
    """A row for each configuration that ran."""
    ran = [result for result in run.results if result.status != Status.SKIPPED]
    if ran and len(ran) <= MAX_ROWS:
        first, several = ran[0], len({result.dtype for result in ran}) > 1
        data = first.variant.get("dataset", "seeded noise")
        ranks = f" on each of {first.variant['nproc']} processes" if "nproc" in first.variant else ""
        say()
        say(f"{first.model} on {data}, batch {first.batch_size}{ranks}, {first.device}", "dim")
        headers = [
            "level",
            "loss scale",
            "float32 batch norm",
            "optimizer",
            "dtype",
            "status",
            "weights, norms, outputs, updates",
        ]
        table([*headers, "last loss", "skipped steps", "images/s"], [_amp_row(r, gate, several) for r in ran], left=7)
    if run.plan and (baseline := run.plan.settings.get("baseline")):
        say(f"also compared with the baseline in {baseline}", "dim")
    for detail in dict.fromkeys(result.detail for result in ran if result.status == Status.PASS and result.detail):
        say(detail, "yellow")
    _warn_if_busy(ran)
    skipped = [result.detail for result in run.results if result.status == Status.SKIPPED]
    for reason in dict.fromkeys(skipped):
        say(f"skipped {skipped.count(reason)}: {reason}", "dim")
