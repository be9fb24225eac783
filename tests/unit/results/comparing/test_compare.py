"""The rules of ``compare``, on records made here."""

import itertools
import json
import math
import random
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from typer.testing import CliRunner

from torchparity.cli.main import app
from torchparity.common.errors import UsageError
from torchparity.measure.statistics import speedup
from torchparity.models.suites.registry import SUITES
from torchparity.report import cases
from torchparity.results import store
from torchparity.results.comparing import latency
from torchparity.results.comparing.compare import Kind, compare, load
from torchparity.results.comparing.latency import Speed
from torchparity.results.plan import Environment, Plan
from torchparity.results.pytorch import pytorch_csv
from torchparity.results.record import Accuracy, Case, Compilation, OutputSample, Performance, Stage, Status
from torchparity.results.store import Run

NAME = "inductor_huggingface_float32_inference_cpu_{}.csv"


def case(model, **axes):
    return Case(**{"experiment": "bench", "suite": "huggingface", "model": model, "backend": "inductor"} | axes)


def ended(model, status=Status.PASS, stage=Stage.COMPARE, detail="", **more):
    return case(model).result(status, stage, detail, **more)


def timed(model, seed, *, eager=1.0, backend=1.0, noise=0.03, samples=10, threads=2, peak=10**8, contention=0.0):
    draw = random.Random(f"{model}{seed}")
    sides = [[base * draw.lognormvariate(0, noise) for _ in range(samples)] for base in (20 * eager, 10 * backend)]
    ratio, interval = speedup(*sides)
    figures = Performance(
        threads=threads,
        eager_samples_ms=sides[0],
        backend_samples_ms=sides[1],
        eager_ms=sorted(sides[0])[samples // 2],
        backend_ms=sorted(sides[1])[samples // 2],
        speedup=ratio,
        speedup_interval=interval,
        eager_peak_bytes=10**8,
        backend_peak_bytes=peak,
        contention=contention,
    )
    return case(model, scenario="performance", batch_size=4).result(Status.PASS, Stage.TIMING, performance=figures)


def sampled(values, *, fingerprint="f", bound=1e-6, name="out", model="m"):
    sample = [OutputSample(name=name, shape=[len(values)], values=values, bound=bound)]
    accuracy = Accuracy(reference="float64", inputs=[], outputs=1, fingerprint=fingerprint, sample=sample)
    return ended(model, accuracy=accuracy)


def run(*results):
    return Run(Path("run"), None, None, list(results))


def kinds(comparison):
    return {change.case.model: change.kind for change in comparison.changes}


def outcomes(old, new, **options):
    return [timing.outcome for timing in compare(run(*old), run(*new), **options).timings]


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ("pass", "fail_accuracy", Kind.WORSE),
        ("pass", "inconclusive", Kind.WORSE),
        ("pass", "skipped", Kind.WORSE),
        ("skipped", "crash", Kind.WORSE),
        ("crash", "pass", Kind.BETTER),
        ("crash", "skipped", Kind.CHANGED),
        ("crash", "timeout", Kind.CHANGED),
        ("crash", "crash", None),
    ],
)
def test_only_a_status_that_got_worse_fails(old, new, kind):
    comparison = compare(run(ended("m", Status(old))), run(ended("m", Status(new))))
    assert kinds(comparison).get("m") == kind
    assert comparison.passed == (kind != Kind.WORSE)


def test_a_vanished_case_fails_unless_allowed_and_an_added_one_is_not():
    few, many = run(ended("a")), run(ended("a"), ended("b", Status.CRASH))
    assert kinds(compare(few, many)) == {"b": Kind.ADDED}
    assert compare(few, many).passed
    assert [change.kind for change in compare(many, few).failing] == [Kind.VANISHED]
    assert compare(many, few, allowed=[Kind.VANISHED]).passed
    assert not compare(few, run(ended("other")), allowed=[Kind.VANISHED]).passed


def test_an_incomplete_run_fails_as_new_and_a_warning_as_old():
    whole = run(ended("a"))
    cut = Run(Path("cut"), Plan(experiment="bench", cases=[case("a"), case("b")]), None, [ended("a")])
    assert "NEW does not match its plan" in compare(whole, cut).problems[0]
    assert compare(cut, whole).passed
    assert "OLD does not match its plan" in compare(cut, whole).warnings[0]
    assert kinds(compare(whole, run(ended("a"), ended("a", Status.CRASH)))) == {"a": Kind.WORSE}


@pytest.mark.parametrize(
    ("new", "moved"),
    [
        (sampled([1.0, math.nan, math.inf]), False),
        (sampled([1.0000015, math.nan, math.inf]), False),
        (sampled([1.0, math.nan, math.inf], name="out.renamed"), False),
        (sampled([1.00001, math.nan, math.inf]), True),
        (sampled([1.0, 0.0, math.inf]), True),
        (sampled([1.0, math.nan, -math.inf]), True),
        (sampled([1.0, math.nan]), True),
    ],
)
def test_reference_outputs_may_move_by_their_rounding_and_no_more(new, moved):
    comparison = compare(run(sampled([1.0, math.nan, math.inf])), run(new))
    assert [change.kind for change in comparison.failing] == [Kind.MOVED] * moved
    assert comparison.outputs_compared == 1


def test_outputs_under_other_weights_are_not_compared():
    comparison = compare(run(sampled([1.0])), run(sampled([2.0], fingerprint="g")))
    assert comparison.passed
    assert (comparison.outputs_compared, len(comparison.other_weights)) == (0, 1)


@pytest.mark.parametrize(
    ("change", "outcome"),
    [
        ({}, Speed.SAME),
        ({"backend": 1.25}, Speed.SLOWER),
        ({"backend": 0.75}, Speed.FASTER),
        ({"backend": 1.07, "samples": 1000}, Speed.SAME),
        ({"backend": 1.25, "noise": 0.5}, Speed.NOISY),
        ({"backend": 3, "samples": 4}, Speed.FEW),
        ({"backend": 3, "threads": 1}, Speed.UNLIKE),
        ({"eager": 0.7}, Speed.EAGER_MOVED),
        ({"eager": 1.5, "backend": 1.5}, Speed.BOTH_SLOWER),
    ],
)
def test_one_case_among_steady_ones(change, outcome):
    old = [timed(model, 0) for model in "abcd"]
    new = [timed("a", 1, **change), *(timed(model, 1) for model in "bcd")]
    assert outcomes(old, new) == [outcome, *[Speed.SAME] * 3]
    assert compare(run(*old), run(*new)).passed == (outcome != Speed.SLOWER)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(machine=st.floats(0.2, 5), slow_down=st.sampled_from([1, 1.25]), count=st.integers(1, 4))
def test_the_speed_of_the_machine_changes_no_outcome(machine, slow_down, count):
    old = [timed(str(model), 0) for model in range(count)]
    new = [timed(str(model), 1, eager=machine, backend=machine * slow_down) for model in range(count)]
    assert outcomes(old, new) == [Speed.SAME if slow_down == 1 else Speed.SLOWER] * count


@pytest.mark.parametrize(
    ("turns", "slow_down", "outcome"),
    [("t", 1.15, Speed.SLOWER), ("t", 1, Speed.SAME), (None, 1.15, Speed.NOISY)],
)
def test_rounds_that_were_timed_in_turns_cancel_the_drift(turns, slow_down, outcome):
    def drifting(seed, factor):
        result = timed("m", seed, samples=30, backend=factor)
        samples = [ms * (0.6 + turn / 30) for turn, ms in enumerate(result.performance.backend_samples_ms)]
        figures = result.performance.model_copy(update={"backend_samples_ms": samples, "turns": turns})
        return result.model_copy(update={"performance": figures})

    assert outcomes([drifting(0, 1)], [drifting(1, slow_down)]) == [outcome]


def test_the_threshold_is_the_users():
    assert outcomes([timed("a", 0)], [timed("a", 1, backend=1.25)], threshold=0.4) == [Speed.SAME]


def test_many_noisy_cases_are_no_failure_although_some_alone_would_be():
    reruns = [[timed(str(model), f"/{seed}", noise=0.2) for model in range(100)] for seed in range(21)]
    together = alone = 0
    for old, new in itertools.pairwise(reruns):
        together += not compare(run(*old), run(*new)).passed
        alone += any(not compare(run(one), run(other)).passed for one, other in zip(old, new, strict=True))
    assert together <= 1 and alone >= 10  # of 20


def test_one_disturbed_sample_hides_no_slow_down():
    new = timed("a", 1, backend=1.25)
    new.performance.eager_samples_ms[3] *= 5
    assert outcomes([timed("a", 0)], [new]) == [Speed.SLOWER]


@pytest.mark.parametrize(("drifts", "outcome"), [(False, Speed.SLOWER), (True, Speed.NOISY)])
def test_a_slow_down_within_a_runs_own_drift_is_no_failure(drifts, outcome):
    new = timed("m", 2, samples=60)
    paces = [0.9, 1.05, 1.2, 1.35, 1.5]
    factors = [paces[turn // 12 if drifts else turn % 5] for turn in range(60)]
    samples = [sample * factor for sample, factor in zip(new.performance.backend_samples_ms, factors, strict=True)]
    figures = new.performance.model_copy(update={"backend_samples_ms": samples, "backend_ms": 12.0})
    steady = [timed(f"other {number}", 1) for number in range(2)]
    pairs = [
        (timed("m", 1, samples=60), new.model_copy(update={"performance": figures})),
        *zip(steady, steady, strict=True),
    ]
    assert latency.judge(pairs, 0.1)[0][0].outcome == outcome


def test_the_test_is_yuens(monkeypatch):
    monkeypatch.setattr(latency, "_BETWEEN_RUNS", 0)
    pair = [timed("a", 0, noise=0.1), timed("a", 1, backend=1.2, noise=0.2, samples=17)]
    logs = [
        [math.log(b / e) for e, b in zip(p.eager_samples_ms, p.backend_samples_ms, strict=True)]
        for p in (result.performance for result in pair)
    ]
    expected = stats.ttest_ind(*logs, equal_var=False, trim=0.2, alternative="less").pvalue
    assert compare(run(pair[0]), run(pair[1])).timings[0].p_value == pytest.approx(expected)


def test_compile_time_memory_and_uncontrolled_latency_are_shown_and_pass():
    def built(seconds, breaks, scale):
        data = {"latency_ms": scale, "predicted_peak_bytes": scale * 10**8}
        compiled = ended("a", compilation=Compilation(seconds=seconds, stats={"graph_breaks": breaks}))
        return run(
            compiled,
            timed("b", 0, peak=scale * 10**8),
            case("c", experiment="sweep").result(Status.PASS, Stage.TIMING, data=data),
        )

    comparison = compare(built(10, 0, 1), built(20, 3, 2))
    assert [change.message for change in comparison.changes] == [
        "0 -> 3",
        "10.0 -> 20.0 s (+100%)",
        "peak 100.0 -> 200.0 MB (+100%)",
        "predicted peak 100.0 -> 200.0 MB (+100%)",
    ]
    assert [(t.outcome, t.ratio) for t in comparison.timings] == [(Speed.SAME, 1), (Speed.NO_CONTROL, 2)]
    assert comparison.passed
    assert compare(built(10, 0, 1), built(11, 0, 1)).changes == []


def test_a_run_equals_its_own_csv_files(tmp_path):
    results = [timed("a", 0), ended("a"), ended("b", Status.FAIL_ACCURACY)]
    results.append(case("b", scenario="performance").result(Status.FAIL_ACCURACY, Stage.COMPARE))
    pytorch_csv.write_all(Run(tmp_path / "log/huggingface", None, None, results))
    (tmp_path / "log/notes.csv").write_text("a,b\n1,2\n")
    imported = load(tmp_path / "log", list(SUITES))
    comparison = compare(imported, run(*results))
    assert all(result.imported for result in imported.results)
    assert (comparison.compared, comparison.changes) == (4, [])
    assert [timing.outcome for timing in comparison.timings] == [Speed.FEW]
    assert [comparison.timings[0].ratio, comparison.machine] == pytest.approx([1, 1], rel=1e-5)


def test_pytorchs_statuses_and_a_file_that_was_appended_to(tmp_path):
    header = "dev,name,batch_size,accuracy,graph_breaks\n"
    path = tmp_path / "inductor_huggingface_amp_training_cuda_accuracy.csv"
    path.write_text(
        f"{header}cuda,a,4,pass,0\ncuda,b,4,pass_due_to_skip,2\n{header}cuda,a,4,infra_error,0\ncuda,c,4,pa"
    )
    imported = load(path, list(SUITES))
    assert [(r.case_id, r.status, r.graph_breaks) for r in imported.results] == [
        ("huggingface/a/inductor/accuracy/training/amp_fp16/cuda/batch=4", Status.CRASH, 0),
        ("huggingface/b/inductor/accuracy/training/amp_fp16/cuda/batch=4", Status.SKIPPED, 2),
    ]
    assert "line 5: a has an earlier row" in imported.warnings[0]
    assert "line 6 is cut short" in imported.warnings[1]


def test_a_file_saved_by_a_spreadsheet(tmp_path):
    path = tmp_path / NAME.format("performance")
    text = "\ufeffMy results\r\nDev;Name;Batch size;Speedup;Abs latency\r\ncpu;a;4;1,5;10,25\r\n;;;;\r\ncpu;b;0;0;0\r\n"
    path.write_bytes((text + "cpu;c;0;model_fail_to_load;0\r\n").encode())
    a, b, c = load(path, list(SUITES)).results
    assert (a.performance.speedup, a.performance.backend_ms, a.performance.eager_ms) == (1.5, 10.25, 15.375)
    assert (b.status, c.status) == (Status.FAIL_TO_RUN, Status.MODEL_FAIL_TO_LOAD)


def test_a_file_of_any_name_pairs_by_model_unless_that_is_ambiguous(tmp_path):
    (tmp_path / "out.csv").write_text("dev,name,batch_size,accuracy\ncpu,a,1,pass\n")
    old = load(tmp_path / "out.csv")
    assert kinds(compare(old, run(ended("a", Status.CRASH)))) == {"a": Kind.WORSE}
    with pytest.raises(UsageError, match=r"has a more than once .* named as BACKEND_SUITE"):
        compare(old, run(ended("a"), case("a", backend="dynamo-onnx").result(Status.PASS, Stage.COMPARE)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n", "not a result file of PyTorch's runner"),
        ("name,speedup\n", "holds no results"),
        ("name,speedup\na,1.2.3\n", "line 2: speedup must be a number"),
        ("name,speedup\na,1,5\n", "line 2: more cells"),
        ("name,speedup\n,1\n", "line 2: the row has no model name"),
        ("name,accuracy\na,passs\n", "line 2: unknown status 'passs'"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "out.csv").write_text(text)
    with pytest.raises(UsageError, match=message):
        load(tmp_path / "out.csv")


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "step.md")
    hostile = "<script>x</script>|\n::error::y"
    sides = {
        "old": [timed("a", 0), timed("few", 0, samples=2), ended(hostile), sampled([1.0])],
        "new": [timed("a", 1, backend=1.5), timed("few", 1, samples=2), ended(hostile, Status.CRASH, detail=hostile)],
    }
    sides["new"].append(sampled([2.0], fingerprint="g"))
    for (name, results), version in zip(sides.items(), ("1.31.0", "1.32.0"), strict=True):
        environment = Environment(packages={"onnxruntime": version, "torch": "2.14.1"}, machine={"cpu": name})
        store.save(Run(Path(name), None, environment, results))
    return lambda *arguments: CliRunner().invoke(app, ["compare", "old", "new/results.jsonl", *arguments])


def test_the_command_says_what_changed_and_what_it_could_not_judge(command):
    done = command()
    assert done.exit_code == 1
    assert ["onnxruntime", "1.31.0", "1.32.0"] in [line.split() for line in done.output.splitlines()]
    assert "2.14.1" not in done.output
    for words in (
        "FAILED: 1 worse, 1 slower",
        "not judged, too few samples",
        "different processors",
        "inputs differ: m",
    ):
        assert words in done.output
    commands = [line for line in done.output.splitlines() if line.lstrip().startswith("::error")]
    assert [line[:14] for line in commands] == ["::error title="] * 2
    assert Path("step.md").read_text() == Path("reports/compare/compare.md").read_text()
    assert "<script>x" not in Path("step.md").read_text() + Path("reports/compare/compare.html").read_text()
    stored = json.loads(Path("reports/compare/compare.json").read_text())
    assert [(change["kind"], change["red"]) for change in stored["changes"]] == [("worse", True), ("slower", True)]


def test_allowed_changes_are_shown_and_pass(command):
    assert command("--allow", "worse").exit_code == 1
    done = command("--allow", "worse", "--allow", "Slower")
    assert done.exit_code == 0
    assert "PASSED: 1 worse (allowed), 1 slower (allowed)" in done.output


@pytest.mark.parametrize(
    ("flags", "message"), [(["--threshold", "10"], "0.1 for 10%"), (["--allow", "slow"], "Did you mean 'slower'")]
)
def test_bad_flags_are_refused(command, flags, message):
    error = command(*flags).exception
    assert isinstance(error, UsageError)
    assert message in str(error)


def test_a_timing_from_a_busy_machine_is_said_to_be_so():
    idle, busy = timed("m", 1, contention=0.02), timed("m", 2, contention=0.5)
    assert (cases.caveats(idle), cases.caveats(busy)) == ([], [cases.BUSY])
    found = compare(run(idle), run(busy))
    assert [timing.outcome for timing in found.timings] == [Speed.BUSY] and found.passed


def test_a_loud_failure_that_turns_silent_is_worse_and_int64_files_read_back(tmp_path):
    for name, status in (("old", "fail_to_run"), ("new", "fail_accuracy")):
        (tmp_path / name).mkdir()
        path = tmp_path / name / "dynamo-onnx_operators_int64_inference_cpu_accuracy.csv"
        path.write_text(f"dev,name,batch_size,accuracy\ncpu,abs,0,{status}\n")
    old, new = (load(tmp_path / name, list(SUITES)) for name in ("old", "new"))
    assert old.results[0].case_id == "operators/abs/dynamo-onnx/accuracy/inference/int64/cpu"
    assert not compare(old, new, 0.1, []).passed and compare(new, old, 0.1, []).passed
