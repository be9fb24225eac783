"""Starting an output folder afresh, or taking up the run that it holds."""

from collections.abc import Callable

from torchparity.common.errors import UsageError
from torchparity.results import folders, provenance, store
from torchparity.results.plan import Environment, Plan
from torchparity.results.record import CauseKind, Result, Status
from torchparity.results.store import Run
from torchparity.runner.jobs import RunOptions


def open_run(new: Run, options: RunOptions, note: Callable[[str], None], fingerprint: Callable[[str], str]) -> Run:
    """``fingerprint`` builds a model again, given its name among a result's sources, and returns its hash."""
    assert new.plan and new.environment
    if (options.resume or options.append) and folders.has_run(new.folder):
        old = store.load(new.folder)
        plan = _joined(old.plan, new.plan) if options.append and old.plan else new.plan
        planned = set(new.plan.own_ids)
        kept = [result for result in old.results if result.case_id not in planned or _stands(result, options)]
        found = {case.case_id for case in old.plan.found} if old.plan else set()  # They are planned anew at the end.
        kept = [result for result in kept if result.case_id not in found]
        if reasons := _mismatches(old, plan, new.environment, options) or _changed_sources(kept, fingerprint):
            verb = "add to" if options.append else "resume"
            raise UsageError(
                f"cannot {verb} {old.folder}: {'; '.join(dict.fromkeys(reasons))}. "
                "Start a new run instead; the old results are then moved aside"
            )
        for warning in old.warnings:
            note(warning)
        again = sum(result.case_id not in found for result in old.results) - len(kept)
        note(f"keeping {len(kept)} result(s) already in {new.folder}")
        if again:
            note(f"running {again} case(s) again, because the machine or a shorter time limit ended them")
        new = Run(new.folder, plan, old.environment, kept)
    elif aside := folders.move_aside(new.folder):
        note(f"moved the earlier results in {new.folder} to {aside}")
    store.save(new)
    return new


def _stands(result: Result, options: RunOptions) -> bool:
    """Whether the result says something about its case, and not only about the machine or the limits of that run."""
    if result.status == Status.TIMEOUT:
        return options.timeout <= result.seconds
    return result.status != Status.OOM and not (result.cause and result.cause.kind == CauseKind.MACHINE)


def _joined(old: Plan, new: Plan) -> Plan:
    cases = {case.case_id: case for case in [*old.cases, *new.cases]}
    sharded = old.selected is not None or new.selected is not None
    selected = list(dict.fromkeys([*old.own_ids, *new.own_ids])) if sharded else None
    joined = {"cases": list(cases.values()), "selected": selected, "sources": old.sources | new.sources}
    return new.model_copy(update=joined)


def _mismatches(old: Run, plan: Plan, environment: Environment, options: RunOptions) -> list[str]:
    if old.plan is None or old.environment is None:
        return [f"it lacks {folders.PLAN} or {folders.ENVIRONMENT}"]
    before = old.plan
    if options.append:
        before = before.model_copy(update={"cases": plan.cases, "sources": plan.sources | before.sources})
    changes = old.environment.differences(environment)
    reasons = [*(f"another environment ({change})" for change in changes), *before.differences(plan)]
    if before.experiment != plan.experiment:
        reasons.append(f"it holds a run of `{before.experiment}`")
    if before.shard != plan.shard and not options.append:
        reasons.append("it holds another shard")
    return reasons


def _changed_sources(results: list[Result], fingerprint: Callable[[str], str]) -> list[str]:
    sources = sorted({pair for result in results for pair in result.sources.items()})
    now = {name: provenance.current(name) for name in dict(sources)}
    changed = [name for name, known in sources if now[name] not in (None, known)]
    changed = changed or [name for name, known in sources if now[name] is None and fingerprint(name) != known]
    return [f"{name} has changed" for name in changed]
