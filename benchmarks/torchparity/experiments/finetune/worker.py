"""One case: every seed in eager mode and compiled, proof that each arm was what it claims, and its timings."""

import functools
import os
import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from typing import Any

import torch

from torchparity.backends import compiled, registry
from torchparity.backends.base import Prepared, Request
from torchparity.errors import UsageError, describe
from torchparity.experiments.finetune import launch, problem, trainer, verdict
from torchparity.experiments.finetune.tasks import Settings, Setup
from torchparity.experiments.finetune.trainer import Arm, Trainer
from torchparity.experiments.finetune.verdict import Outcome, Pair
from torchparity.measure import devices, timing
from torchparity.measure.statistics import paired
from torchparity.results.failure import CaseFailed, Steps
from torchparity.results.record import Case, Compilation, Result, Stage, Status
from torchparity.runner.channel import Channel, Task

_TIMING_ROUNDS = 10
_HALVES = {torch.float16, torch.bfloat16}


def preflight(task: Task) -> dict[str, str | int]:
    facts = devices.check(task.device)
    for name, spec in Settings.model_validate(task.settings).backends.items():
        registry.check(spec, torch.device(task.device))
        if not isinstance(registry.create(spec), compiled.Compiled):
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
    (case,) = task.cases
    if "nproc" in case.variant:
        launch.summon(task)
    channel.deliver(run_case(task, Steps(channel.stage), channel.clock, channel.exclusive))


def run_case(
    task: Task,
    steps: Steps,
    clock: Callable[[], float],
    exclusive: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> Result:
    (case,), settings = task.cases, Settings.model_validate(task.settings)
    devices.use(task.device)
    if not settings.warm_cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(task.scratch / "inductor")
    try:
        with steps.attempt(Stage.LOAD, Status.MODEL_FAIL_TO_LOAD):
            accelerator = trainer.accelerator(torch.device(task.device))
            # Compiled code keeps the thread count that it was made with, so timing uses this one too.
            torch.set_num_threads(task.shared_threads)
            loaded = problem.load(Setup.of(case), accelerator.num_processes)
            coach = Trainer(loaded, case.dtype, accelerator, clock)
        with steps.attempt(Stage.COMPILE, Status.FAIL_TO_RUN):
            prepared = _prepare(coach, registry.create(settings.backends[case.backend]), task)
        arms = {"eager": Arm(coach.model), "compiled": Arm(prepared.call)}
        with prepared.settings():
            with steps.attempt(Stage.EAGER, Status.EAGER_FAIL_TO_RUN):
                _check_precision(coach, case.dtype)
            seeds = range(1, loaded.setup.seeds + 1)
            pairs = [_train_pair(coach, arms, seed, case.dtype, steps) for seed in seeds]
            with steps.attempt(Stage.TIMING, Status.FAIL_TO_RUN), exclusive():
                contention = timing.Contention()
                samples = _time(coach, list(arms.values()), clock)
                waited = contention.share()
            _check_compiled(arms)
    except CaseFailed as failure:
        return failure.result(case)
    steps.enter(Stage.COMPARE)
    return _result(case, coach, pairs, arms, samples, waited, is_cold=not settings.warm_cache)


def _prepare(coach: Trainer, backend: Any, task: Task) -> Prepared:
    request = Request(
        module=coach.model,
        args=(),
        kwargs=next(coach.batches())[0],
        dynamic_axes={},
        device=coach.device,
        training=True,
        threads=task.shared_threads,
        folder=task.scratch,
        _example_output=None,
    )
    prepared: Prepared = backend.prepare(request)
    return prepared


def _check_precision(coach: Trainer, dtype: str) -> None:
    seen = coach.computes_in()
    if seen & _HALVES != {coach.half} - {None}:
        names = " and ".join(sorted(str(each).removeprefix("torch.") for each in seen))
        raise CaseFailed(Status.FAIL_TO_RUN, Stage.EAGER, f"{dtype} was not in use: the layers computed in {names}")


def _check_compiled(arms: dict[str, Arm]) -> None:
    if why := compiled.fallback():
        raise CaseFailed(Status.FAIL_TO_RUN, Stage.COMPILE, why)
    if (ours := arms["compiled"].output_dtype) != (theirs := arms["eager"].output_dtype):
        why = f"the compiled arm did not use eager's precision: it gave {ours}, and eager {theirs}"
        raise CaseFailed(Status.FAIL_TO_RUN, Stage.COMPILE, why)


def _jitter(size: float, generator: torch.Generator, weight: torch.Tensor) -> None:
    weight.mul_(1 + size * torch.empty(weight.shape).uniform_(-1, 1, generator=generator).to(weight.device))


def _train_pair(coach: Trainer, arms: dict[str, Arm], seed: int, dtype: str, steps: Steps) -> Pair:
    context, graphs = f"seed {seed}", compiled.stats()["unique_graphs"]
    with steps.attempt(Stage.EAGER, Status.EAGER_FAIL_TO_RUN, context):
        coach.start_from(seed)
        untrained = coach.evaluate(arms["eager"])
        eager = Outcome(coach.train(arms["eager"]), coach.evaluate(arms["eager"]))
        jitter = functools.partial(_jitter, verdict.ROUNDING[dtype], torch.Generator().manual_seed(seed))
        early = min(verdict.EARLY_STEPS, len(eager.curve.losses))
        jittered = [coach.train(arms["eager"], early, jitter) for _ in range(verdict.JITTERS)]
    if compiled.stats()["unique_graphs"] > graphs:
        raise CaseFailed(Status.FAIL_TO_RUN, Stage.EAGER, "the model compiles itself, so there is no eager arm")
    if arms["compiled"].train_first_ms is None:
        with steps.attempt(Stage.COMPILE, Status.FAIL_TO_RUN):
            coach.train(arms["compiled"], 1)
        _check_compiled(arms)
    with steps.attempt(Stage.TRAIN, Status.FAIL_TO_RUN, context):
        ours = Outcome(coach.train(arms["compiled"]), coach.evaluate(arms["compiled"]))
    print(f"{context}: untrained {untrained}, eager {eager.final}, compiled {ours.final}")
    return Pair(seed, untrained, eager, jittered, ours)


def _time(coach: Trainer, arms: list[Arm], clock: Callable[[], float]) -> dict[str, list[list[float]]]:
    """Samples of a steady step for each arm, taken in turns. The weights are of no further use."""
    samples = {}
    for phase, step, batch in (
        ("train", coach.step, next(coach.batches())),
        ("eval", coach.infer, next(coach.held_out_batches())),
    ):
        coach.model.train(phase == "train")
        sides = [functools.partial(step, arm, batch) for arm in arms]
        if coach.accelerator.num_processes == 1:
            samples[phase] = timing.interleave(sides, _TIMING_ROUNDS, clock)
        else:  # Every process must make the same number of calls, so that cannot depend on a clock.
            rounds = [[1000 * timing.seconds(side, 1, clock) for side in sides] for _ in range(1 + _TIMING_ROUNDS)]
            samples[phase] = [list(side) for side in zip(*rounds[1:], strict=True)]
    return samples


def _by_metric(scores: list[dict[str, float]]) -> dict[str, list[float]]:
    return {metric: [score[metric] for score in scores] for metric in scores[0]}


def _result(
    case: Case,
    coach: Trainer,
    pairs: list[Pair],
    arms: dict[str, Arm],
    samples: dict[str, list[list[float]]],
    contention: float | None,
    is_cold: bool,
) -> Result:
    loaded = coach.problem
    judged = verdict.judge(pairs, case.dtype, loaded.chance, loaded.held_out.size)
    data: dict[str, Any] = {"curves": {}, "metrics": {}, "arms": {}}
    for index, (side, arm) in enumerate(arms.items()):
        outcomes: list[Outcome] = [getattr(pair, side) for pair in pairs]
        final = _by_metric([outcome.final for outcome in outcomes])
        times = {"train_first_ms": arm.train_first_ms, "eval_first_ms": arm.eval_first_ms}
        times |= {f"{phase}_steady_ms": statistics.median(sides[index]) for phase, sides in samples.items()}
        norms = [outcome.curve.gradient_norms[: verdict.EARLY_STEPS] for outcome in outcomes]
        data["arms"][side] = {"final": final, "early_gradient_norms": norms, **times}
        data["curves"] |= {f"{side} seed {seed}": each.curve.losses for seed, each in enumerate(outcomes, 1)}
        data["metrics"] |= {f"{side} {metric}": sum(final[metric]) / len(pairs) for metric in loaded.chance}
        data["metrics"] |= {f"{side} {name.replace('_', ' ')}": value for name, value in times.items()}
    eager, ours = data["arms"]["eager"], data["arms"]["compiled"]
    extra_ms = max(0.0, sum(ours[f"{phase}_first_ms"] - ours[f"{phase}_steady_ms"] for phase in samples))
    is_wrong = judged.status == Status.FAIL_ACCURACY  # A wrong answer gets no speed-up.
    if is_cold and not is_wrong:
        data["break_even_steps"] = pays = verdict.break_even(
            extra_ms, eager["train_steady_ms"], ours["train_steady_ms"]
        )
        data["metrics"] |= {"break-even steps": pays} if pays else {}
    schedule = loaded.setup.schedule
    data["metrics"] |= {f"chance {metric}": value for metric, value in loaded.chance.items()}
    data |= {
        "chance": loaded.chance,
        "untrained": _by_metric([pair.untrained for pair in pairs]),
        "early": [asdict(each) for each in judged.early],
        "differences": {metric: asdict(gap) for metric, gap in judged.final.items()},
        "schedule": asdict(schedule),
        "notes": [*loaded.notes, f"{len(pairs)} seed(s) of {schedule.steps} steps; weights: {coach.weights}"],
    }
    performance = paired(samples["train"][0], samples["train"][1], torch.get_num_threads(), contention)
    if is_wrong:
        performance = performance.model_copy(update={"speedup": None, "speedup_interval": None})
    recorded = {"compilation": Compilation(seconds=extra_ms / 1000, stats=compiled.stats()), "performance": performance}
    return case.result(judged.status, Stage.COMPARE, judged.detail, weights=coach.weights, data=data, **recorded)
