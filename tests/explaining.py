"""``explain`` for a file, in this process."""

import subprocess
import sys
from pathlib import Path

from torchparity.check import pipeline
from torchparity.models.case_options import CaseOptions
from torchparity.runner.channel import Task
from torchparity.workflows.explain import files
from torchparity.workflows.explain.checks import Checks
from torchparity.workflows.explain.journal import Journal
from torchparity.workflows.explain.record import FLOAT_FILE, Explanation


def explained(target, backend, folder, float_file=None, **options):
    options, found = CaseOptions(**options), Explanation(case_id="case")
    folders = {"out": folder / "out", "scratch": folder / "scratch"}
    settings = {FLOAT_FILE: str(float_file)} if float_file else {}
    task = Task(entry="", cases=[], settings=settings, threads=1, shared_threads=1, memory=2**34, **folders)
    task.out.mkdir()
    model = pipeline.SharedModel(lambda: pipeline.load(target, backend, options))
    checks = Checks(Journal(), backend, options, 1, task.scratch / "check")

    def record(note="", **findings):
        nonlocal found
        found = found.model_copy(update=findings).noted(note)

    whole = checks.journal.ask("the model", lambda: checks.run(lambda: model, keep=task.out / "inputs"))
    record(status=whole.status, detail=whole.detail)
    files.explain(task, checks, [(model, options)], whole, record)
    return found


def assert_stands_alone(workaround):
    """The script writes the very file that was checked, without torchparity."""
    repaired = Path(workaround.repaired_file)
    checked = repaired.read_bytes()
    repaired.unlink()
    code = "import runpy, sys; sys.modules['torchparity'] = None; runpy.run_path(sys.argv[1], None, '__main__')"
    subprocess.run([sys.executable, "-c", code, workaround.file], check=True, capture_output=True)
    assert repaired.read_bytes() == checked
