"""Registers a session for each job, or shard of a job, in ci/jobs.toml."""

import compileall
import hashlib
import importlib.util
import json
import os
import runpy
import shutil
import sys
import tomllib
from pathlib import Path
from typing import Any

import nox
from nox.command import CommandFailed

nox.needs_version = ">=2024.4.15"

ROOT = Path(__file__).parent.resolve()
TABLE = runpy.run_path(str(ROOT / "ci" / "job_table.py"))
JOBS: dict[str, Any] = TABLE["jobs"]()
SHARED_PINS = "ci/requirements.txt"
DEFAULT_JOBS = ("lint", "tests")


def interpreter(session: nox.Session, job: Any) -> str:
    """The Python of the job's environment, built first if its pins have changed. Jobs with the same pins share one."""
    if session.venv_backend == "none":  # --no-venv: the caller's own, untouched
        return sys.executable if importlib.util.find_spec("torch") else shutil.which("python") or sys.executable
    constraints = job.constraints or SHARED_PINS
    home = session.cache_dir.resolve() / (f"environment-{Path(constraints).stem}" if job.constraints else "environment")
    python, stamp = home / "bin" / "python", home / "built-from"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    if unknown := set(job.extras) - set(project["optional-dependencies"]):
        session.error(f"pyproject.toml has no extra {min(unknown)!r}")
    wanted = [project[key] for key in ("dependencies", "optional-dependencies", "scripts")]
    wanted += [(ROOT / constraints).read_text(encoding="utf-8"), sys.version, str(home)]
    key = hashlib.sha256(json.dumps(wanted).encode()).hexdigest()
    built_from, *installed = stamp.read_text().split(" ") if python.exists() and stamp.exists() else [""]
    extras = job.extras if job.constraints else ["dev", *job.extras]
    is_current = built_from == key
    if not is_current:
        session.log(f"Building the environment of {constraints}. This takes minutes and about 6 GB.")
        session.run(sys.executable, "-m", "venv", "--clear", str(home), external=True)
        installed = []
    if not is_current or set(extras) - set(installed):
        extras = sorted({*extras, *installed})
        install = ("-m", "pip", "install", "--constraint", constraints, "--editable", f".[{','.join(extras)}]")
        session.run(str(python), *install, external=True, silent=True)
        stamp.write_text(" ".join([key, *extras]))
    return str(python)


def run_job(session: nox.Session, job: Any, name: str, arguments: list[str], owner: str = "") -> list[str]:
    """Run one job, or one shard, and return what failed. Its coverage goes to the folder of ``owner``."""
    failed = []
    for other in [] if arguments else job.completes:
        if not (ROOT / "reports" / other / "results.jsonl").exists():
            session.log(f"reports/{other} has no results yet, so that job runs first.")
            failed += run_job(session, JOBS[other], other, [])
    env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))}
    python = interpreter(session, job)
    launcher = [python]
    # An install compiles its files, but an editable one does not. With PYTHONDONTWRITEBYTECODE each process then would.
    compileall.compile_dir(ROOT / "src", quiet=2)
    env["ORT_DISABLE_TELEMETRY"] = os.environ.get("ORT_DISABLE_TELEMETRY", "1")  # Some scripts import it before us.
    if job.tools and session.venv_backend != "none":
        session.run(python, "ci/system_tools.py", *job.tools, external=True)
        env |= json.loads((ROOT / ".nox" / "tools" / "environment.json").read_text())
    if job.covered:
        data = ROOT / "reports" / (owner or name) / "coverage"
        if not owner:
            shutil.rmtree(data, ignore_errors=True)
        data.mkdir(parents=True, exist_ok=True)
        env["COVERAGE_FILE"] = str(data / ".coverage")
        env["PYTHONPATH"] += os.pathsep + str(ROOT / "ci" / "untraced")
        launcher += ["-m", "coverage", "run"]
    if job.selections and not {"--resume", "--list"} & set(arguments):
        # A selection that does not start must not be stood in for by its last run.
        shutil.rmtree(ROOT / "reports" / name / TABLE["PARTS"], ignore_errors=True)
    for command in job.commands(name, arguments, reserve=sum(JOBS[other].seconds for other in job.also)):
        try:
            session.run(*launcher, *command, env=env, external=True)
        except CommandFailed:
            failed.append(" ".join(command) if job.steps or job.selections else name)
    for other in job.also if name == job.sessions[-1] else []:
        failed += run_job(session, JOBS[other], other, [], owner=name)
    return failed


def register(job: Any, name: str) -> None:
    def run(session: nox.Session) -> None:
        if sys.platform == "win32":
            session.error("The sessions fork their workers, which Windows cannot. Use WSL, or a Linux container.")
        if sys.platform != "linux":
            session.warn("The sessions and their expectations are for Linux. If they fail here, use a Linux container.")
        if session.posargs and not job.run:
            session.warn(f"{name} takes no arguments, so those after -- do not reach it.")
        if failed := run_job(session, job, name, list(session.posargs)):
            session.error(f"failed: {'; '.join(failed)}")

    run.__doc__ = job.description
    tags = [tag for tag in (job.name if job.shards else None, job.tier) if tag]
    # Nox's own environment stays empty. It is there so that --no-venv can be told from its absence.
    options = {"venv_backend": "venv", "venv_params": ["--without-pip"], "reuse_venv": True}
    nox.session(name=name, tags=tags, default=name in DEFAULT_JOBS, **options)(run)  # type: ignore[call-overload]


for job in JOBS.values():
    for name in job.sessions:
        register(job, name)
