"""One case: every seed in eager mode and compiled, proof that each arm was what it claims, and its timings."""

import functools
import os
import statistics
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch

from torchparity.backends import registry
from torchparity.backends.protocol import Prepared, Request
from torchparity.common.errors import UsageError, describe
from torchparity.hardware import devices
from torchparity.measure import timing
from torchparity.measure.statistics import paired
from torchparity.results.failure import CaseFailed, Steps
from torchparity.results.payloads import ArmData, FinetuneData
from torchparity.results.record import Case, Compilation, Result, Stage, Status
from torchparity.runner import ranks
from torchparity.runner.channel import Channel, Task
from torchparity.workflows.finetune import problem, verdict
from torchparity.workflows.finetune.tasks import Settings, Setup
from torchparity.workflows.finetune.trainer import Arm, Trainer, make_accelerator
from torchparity.workflows.finetune.verdict import Pair, Trained

_TIMING_ROUNDS = 10
_HALVES = {torch.float16, torch.bfloat16}


def preflight(task: Task) -> dict[str, str | int]:
    facts = devices.check(task.device)
    for name, backend in Settings.model_validate(task.settings).backends.items():
        registry.preflight(backend, torch.device(task.device))
        if not backend.resolve().compiles_when_called:
            raise UsageError(f"finetune takes back ends of torch.compile, and {name} has a prepare method instead")
    for setup in dict.fromkeys(map(Setup.of, task.cases)):
        try:
            problem.load(setup)
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"cannot use {setup.dataset} with the model {setup.model}: {describe(error)}") from None
    return facts


def run(task: Task, channel: Channel) -> None:
    if "nproc" in task.cases[0].variant and not task.rank:
        ranks.call_launched(task)
    channel.deliver(run_case(task, channel))


def run_case(task: Task, channel: Channel) -> Result:
    (case,), settings = task.cases, Settings.model_validate(task.settings)
    steps, clock = Steps(channel.stage), channel.clock
    devices.use(task.device)
    if not settings.warm_cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(task.scratch / "inductor")
    try:
        with steps.attempt(Stage.LOAD, Status.MODEL_FAIL_TO_LOAD):
            accelerator = make_accelerator(torch.device(task.device))
            # Compiled code keeps the thread count that it was made with, so timing uses this one too.
            torch.set_num_threads(task.shared_threads)
            loaded = problem.load(Setup.of(case), accelerator.num_processes)
            trainer = Trainer(loaded, case.dtype, accelerator, clock)
        with steps.attempt(Stage.COMPILE, Status.FAIL_TO_RUN):
            prepared = _prepare(trainer, settings.backends[case.backend].resolve(), task)
        arms = {"eager": Arm(trainer.model), "compiled": Arm(prepared.call)}
        with prepared.settings():
            with steps.attempt(Stage.EAGER, Status.EAGER_FAIL_TO_RUN):
                _check_precision(trainer, case.dtype)
            seeds = range(1, loaded.setup.seeds + 1)
            pairs = [_train_pair(trainer, arms, prepared, seed, case.dtype, steps) for seed in seeds]
            with steps.attempt(Stage.TIMING, Status.FAIL_TO_RUN), channel.exclusive():
                contention = timing.Contention()
                samples = _time(trainer, list(arms.values()), clock)
                waited = contention.share()
            _check_compiled(arms, prepared)
    except CaseFailed as failure:
        return failure.result(case)
    steps.enter(Stage.COMPARE)
    return _result(
        case, trainer, pairs, arms, samples, waited, prepared.compilation().stats, is_cold=not settings.warm_cache
    )


def _prepare(trainer: Trainer, backend: Any, task: Task) -> Prepared:
    request = Request(
        module=trainer.model,
        args=(),
        kwargs=next(trainer.batches())[0],
        dynamic_axes={},
        device=trainer.device,
        training=True,
        threads=task.shared_threads,
        folder=task.scratch,
        _example_output=None,
        _draws=True,  # Both arms get the same dropout masks.
    )
    prepared: Prepared = backend.prepare(request)
    return prepared


def _check_precision(trainer: Trainer, dtype: str) -> None:
    seen = trainer.computes_in()
    if seen & _HALVES != {trainer.half} - {None}:
        names = " and ".join(sorted(str(each).removeprefix("torch.") for each in seen))
        raise CaseFailed(Status.FAIL_TO_RUN, Stage.EAGER, f"{dtype} was not in use: the layers computed in {names}")


def _check_compiled(arms: dict[str, Arm], prepared: Prepared) -> None:
    if cause := prepared.fallback():
        raise CaseFailed(Status.FAIL_TO_RUN, Stage.COMPILE, cause.message, cause)
    if (ours := arms["compiled"].output_dtype) != (theirs := arms["eager"].output_dtype):
        why = f"the compiled arm did not use eager's precision: it gave {ours}, and eager {theirs}"
        raise CaseFailed(Status.FAIL_TO_RUN, Stage.COMPILE, why)


def _jitter(size: float, generator: torch.Generator, weight: torch.Tensor) -> None:
    weight.mul_(1 + size * torch.empty(weight.shape).uniform_(-1, 1, generator=generator).to(weight.device))


def _train_pair(
    trainer: Trainer, arms: dict[str, Arm], prepared: Prepared, seed: int, dtype: str, steps: Steps
) -> Pair:
    context, graphs = f"seed {seed}", prepared.compilation().stats["unique_graphs"]
    with steps.attempt(Stage.EAGER, Status.EAGER_FAIL_TO_RUN, context):
        trainer.start_from(seed)
        untrained = trainer.evaluate(arms["eager"])
        eager = Trained(trainer.train(arms["eager"]), trainer.evaluate(arms["eager"]))
        jitter = functools.partial(_jitter, verdict.ROUNDING[dtype], torch.Generator().manual_seed(seed))
        early = min(verdict.EARLY_STEPS, len(eager.curve.losses))
        jittered = [trainer.train(arms["eager"], early, jitter) for _ in range(verdict.JITTERS)]
    if prepared.compilation().stats["unique_graphs"] > graphs:
        raise CaseFailed(Status.FAIL_TO_RUN, Stage.EAGER, "the model compiles itself, so there is no eager arm")
    if arms["compiled"].train_first_ms is None:
        with steps.attempt(Stage.COMPILE, Status.FAIL_TO_RUN):
            trainer.train(arms["compiled"], 1)
        _check_compiled(arms, prepared)
    with steps.attempt(Stage.TRAIN, Status.FAIL_TO_RUN, context):
        ours = Trained(trainer.train(arms["compiled"]), trainer.evaluate(arms["compiled"]))
    print(f"{context}: untrained {untrained}, eager {eager.final}, compiled {ours.final}")
    return Pair(seed, untrained, eager, jittered, ours)


def _time(trainer: Trainer, arms: list[Arm], clock: Callable[[], float]) -> dict[str, list[list[float]]]:
    """Samples of a steady step for each arm, taken in turns. The weights are of no further use."""
    samples = {}
    for phase, step, batch in (
        ("train", trainer.step, next(trainer.batches())),
        ("eval", trainer.infer, next(trainer.held_out_batches())),
    ):
        trainer.model.train(phase == "train")
        sides = [functools.partial(step, arm, batch) for arm in arms]
        if trainer.accelerator.num_processes == 1:
            samples[phase] = timing.interleave(sides, _TIMING_ROUNDS, clock)
        else:  # Every process must make the same number of calls, so that cannot depend on a clock.
            rounds = [[1000 * timing.seconds(side, 1, clock) for side in sides] for _ in range(1 + _TIMING_ROUNDS)]
            samples[phase] = [list(side) for side in zip(*rounds[1:], strict=True)]
    return samples


def _by_metric(scores: list[dict[str, float]]) -> dict[str, list[float]]:
    return {metric: [score[metric] for score in scores] for metric in scores[0]}


def _result(
    case: Case,
    trainer: Trainer,
    pairs: list[Pair],
    arms: dict[str, Arm],
    samples: dict[str, list[list[float]]],
    contention: float | None,
    stats: dict[str, int],
    is_cold: bool,
) -> Result:
    loaded = trainer.problem
    judged = verdict.judge(pairs, case.dtype, loaded.chance, loaded.held_out.size)
    curves, metrics, recorded = dict[str, list[float]](), dict[str, float](), dict[str, ArmData]()
    for index, (side, arm) in enumerate(arms.items()):
        outcomes: list[Trained] = [getattr(pair, side) for pair in pairs]
        final = _by_metric([outcome.final for outcome in outcomes])
        times = {"train_first_ms": arm.train_first_ms or 0.0, "eval_first_ms": arm.eval_first_ms or 0.0}
        times |= {f"{phase}_steady_ms": statistics.median(sides[index]) for phase, sides in samples.items()}
        norms = [outcome.curve.gradient_norms[: verdict.EARLY_STEPS] for outcome in outcomes]
        recorded[side] = ArmData(final=final, early_gradient_norms=norms, **times)
        curves |= {f"{side} seed {seed}": each.curve.losses for seed, each in enumerate(outcomes, 1)}
        metrics |= {f"{side} {metric}": sum(final[metric]) / len(pairs) for metric in loaded.chance}
        metrics |= {f"{side} {name.replace('_', ' ')}": value for name, value in times.items()}
    eager, ours = recorded["eager"], recorded["compiled"]
    extra_ms = max(0.0, ours.train_first_ms - ours.train_steady_ms + ours.eval_first_ms - ours.eval_steady_ms)
    is_wrong = judged.status == Status.FAIL_ACCURACY  # A wrong answer gets no speed-up.
    performance = paired(samples["train"][0], samples["train"][1], torch.get_num_threads(), contention)
    pays = verdict.break_even(extra_ms, eager.train_steady_ms, ours.train_steady_ms)
    measured = (
        FinetuneData(break_even_steps=pays) if is_cold and not (is_wrong or performance.disturbed) else FinetuneData()
    )
    metrics |= {"break-even steps": measured.break_even_steps} if measured.break_even_steps else {}
    schedule = loaded.setup.schedule
    data = FinetuneData(
        curves=curves,
        metrics=metrics | {f"chance {metric}": value for metric, value in loaded.chance.items()},
        arms=recorded,
        chance=loaded.chance,
        untrained=_by_metric([pair.untrained for pair in pairs]),
        early=[asdict(each) for each in judged.early],
        differences={metric: asdict(gap) for metric, gap in judged.final.items()},
        schedule=asdict(schedule),
        notes=[*loaded.notes, f"{len(pairs)} seed(s) of {schedule.steps} steps; weights: {trainer.weights}"],
    ).updated(measured)
    if is_wrong:
        performance = performance.model_copy(update={"speedup": None, "speedup_interval": None})
    costs = {"compilation": Compilation(seconds=extra_ms / 1000, stats=stats), "performance": performance}
    return case.result(judged.status, Stage.COMPARE, judged.detail, weights=trainer.weights, data=data, **costs)
