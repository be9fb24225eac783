"""From the flags of ``fuzz`` to its jobs: first the parts of the search, and then a case for each finding."""

import functools
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from torchparity.backends.onnx.options import short_name
from torchparity.common.errors import UsageError
from torchparity.common.files import near
from torchparity.common.flags import parse_devices
from torchparity.results import folders
from torchparity.results.expectations import Expectations
from torchparity.results.payloads import FuzzData
from torchparity.results.record import Case, Result
from torchparity.results.store import Run
from torchparity.runner.jobs import Experiment, Job
from torchparity.workflows.check import config
from torchparity.workflows.check.settings import AnyBackend
from torchparity.workflows.explain import record
from torchparity.workflows.fuzz import causes
from torchparity.workflows.fuzz.options import DEFAULT_SECONDS, FuzzOptions
from torchparity.workflows.fuzz.programs.program import RUN_LENGTH

_WORKER = "torchparity.workflows.fuzz.worker"
_LEAST_PARTS, _MOST_RUNS_IN_A_PART = 8, 16
_MOST_SECONDS_OF_A_PART = 600  # An interruption loses only the parts that are running.


class Settings(BaseModel):
    backend: AnyBackend
    backend_names: list[str] = []
    seed: int
    first: int
    seconds: float | None = None  # for each stream
    timeout: float
    explains: bool = True


def finding_files(name: str) -> dict[str, str]:
    stem = f"{folders.FINDINGS}/{name}"
    return {"target": f"{stem}.py", "report": f"{stem}.md", "reproducer": f"{folders.REPRODUCERS}/{name}.py"}


def workaround_files(name: str) -> dict[str, str]:
    """By their names in the folder of ``explain``."""
    files = (record.WORKAROUND, record.TEST, record.TEST_DATA, record.EXAMPLE_DATA)
    return {file: f"{folders.WORKAROUNDS}/{name}/{file}" for file in files}


def is_finding(case: Case) -> bool:
    return "program" in case.variant


def _case(name: str, backend: str, device: str, provider: str | None, **more: Any) -> Case:
    setting = [device] * (device != "cpu") + [f"provider={provider}"] * bool(provider)
    more["variant"] = more.get("variant", {}) | ({"provider": provider} if provider else {})
    case_id = "/".join(["fuzz", name, backend, *setting])
    return Case(case_id=case_id, experiment="fuzz", model=name, backend=backend, device=device, **more)


def _parts(options: FuzzOptions, streams: int) -> dict[str, dict[str, int]]:
    """A range of programs for each case, or with a time limit a stream of them for each worker."""
    if options.programs is None:
        return {f"stream-{i + 1}-of-{streams}": {"stream": i, "streams": streams} for i in range(streams)}
    size = RUN_LENGTH * min(_MOST_RUNS_IN_A_PART, math.ceil(options.programs / RUN_LENGTH / _LEAST_PARTS))
    end = options.first + options.programs
    ranges = ((start, min(end, start + size)) for start in range(options.first, end, size))
    return {f"programs-{start}-to-{stop - 1}": {"start": start, "stop": stop} for start, stop in ranges}


def experiment(options: FuzzOptions, streams: int, out: Path) -> Experiment:
    if options.seconds is not None and options.programs is not None:
        raise UsageError("give --seconds or --programs, not both")
    device, accelerators = parse_devices([options.device])
    configured = config.read()
    name = options.backend.strip()
    backend = configured.backend(name)
    provider = options.provider and short_name(options.provider)
    if options.provider:
        on_provider = backend.on_provider(options.provider)
        if not on_provider:
            raise UsageError(f"--provider applies to the back ends that run in ONNX Runtime, and {name} does not")
        backend = on_provider
    backend.validate_for(device)
    case_named = functools.partial(_case, backend=name, device=device, provider=provider)
    seconds = options.seconds or DEFAULT_SECONDS
    rounds = math.ceil(seconds / _MOST_SECONDS_OF_A_PART)
    settings = Settings(
        backend=backend,
        backend_names=list(configured.backends),
        seed=options.seed,
        first=options.first,
        seconds=None if options.programs else seconds / rounds,
        timeout=options.check_timeout,
        explains=not options.no_explain,
    )
    parts = _parts(options, rounds * (1 if accelerators else streams))

    def follow_up(run: Run, expectations: Expectations) -> list[Job]:
        found = (finding for result in run.results for finding in FuzzData.of(result).findings)
        known = [row.case_id.split("/")[1] for row in expectations if row.case_id.startswith("fuzz/")]
        own = [each for each in known if any(row.case_id == case_named(each).case_id for row in expectations)]
        jobs = []
        for cause, finding in causes.distinct(found, own).items():
            mode = "training" if "gradient" in finding.marks else "inference"
            variant = {"program": finding.number, "count": finding.count}
            variant |= {"variation": finding.variation} if finding.variation else {}
            folders.claim(out, [*finding_files(cause).values(), *workaround_files(cause).values()])
            jobs.append(Job((case_named(cause, mode=mode, variant=variant),)))
        return jobs

    def on_finding(command: str, case: Case) -> list[str]:
        flags = ["--training"] * (case.mode == "training") + ["--device", options.device] * (device != "cpu")
        flags += ["--provider", provider] if provider else []
        flags += ["--timeout", f"{options.check_timeout:g}"] if case.model.endswith("hang") else []
        return [
            command,
            f"{near((out / finding_files(case.model)['target']).absolute())}:build",
            "--backend",
            name,
            *flags,
        ]

    def repeat(case: Case) -> list[str]:
        if is_finding(case):
            return on_finding("check", case)
        own = (
            {"first": case.variant["start"], "programs": int(case.variant["stop"]) - int(case.variant["start"])}
            if options.programs
            else {}
        )
        flags = replace(options, **own).flags()  # type: ignore[arg-type]
        return ["fuzz", *("--timeout" if word == "--check-timeout" else word for word in flags)]

    def explain(result: Result) -> list[str] | None:
        return on_finding("explain", result) if is_finding(result) else None

    return Experiment(
        name="fuzz",
        jobs=[Job((case_named(part, variant=variant),)) for part, variant in parts.items()],
        worker=f"{_WORKER}:run",
        preflight=f"{_WORKER}:preflight",
        # The float64 reference loads dynamo, which would cost each new child seconds.
        preload=[_WORKER, "torch._dynamo", *backend.preload, *backend.warm_up],
        settings=settings.model_dump(mode="json", exclude_defaults=True),
        sources=backend.sources(),
        repeat=repeat,
        explain=explain,
        follow_up=follow_up,
        accelerators=accelerators,
        seed=options.seed,
    )
