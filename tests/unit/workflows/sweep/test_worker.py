"""The sweep's worker, called in this process, on small models of every awkward kind."""

import csv
import importlib.util
import itertools
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import transformers

from torchparity.common.errors import UsageError
from torchparity.models.case_options import CaseOptions
from torchparity.models.suites import catalogue, sweep_models
from torchparity.report.sections import sweep as report
from torchparity.results import gate
from torchparity.results.store import Run
from torchparity.runner.channel import Task
from torchparity.workflows.check.config import Config
from torchparity.workflows.sweep import budget, plan, worker
from torchparity.workflows.sweep.grid import Point
from torchparity.workflows.sweep.options import SweepOptions

MODELS = """
import functools, torch, torchparity
from torch import nn

class Net(nn.Module):
    def __init__(self, extra=lambda y: y):
        super().__init__()
        self.layers, self.extra = nn.Sequential(nn.Linear(64, 256), nn.BatchNorm1d(256), nn.Linear(256, 8)), extra
    def forward(self, x):
        return self.extra(self.layers(x))

def net(extra=lambda y: y): return Net(extra), (torch.randn(2, 64),)
def pairs(): return net(lambda y: (y @ y.T).softmax(-1))
def reads(): return net(lambda y: y * 2 if y.abs().sum() > 0 else y)
def filters(): return net(lambda y: torch.cat([row[row > 0] for row in y]))
def broken(): return net(lambda y: y.view(7, 7, 7))
def frozen(): return net(lambda y: y.detach())
def lazy(): return nn.LazyLinear(4), (torch.randn(2, 64),)
def moved(): return Net().to("cpu"), (torch.randn(2, 64),)
def unbuildable(): raise OSError("no checkpoint")
def huge(): return nn.Linear(2**20, 2**20), (torch.randn(2, 2**20),)
def huge_and_reads(): return nn.Sequential(Net(lambda y: y * y.sum().item()), nn.Linear(2**20, 2**20)), net()[1]

@functools.cache
def table(): return torch.randn(8)
def cached(): return net(lambda y: y + table())

def steps_first():
    axes = [torchparity.Axis("batch", {0: 1}), torchparity.Axis("sequence", {0: 0})]
    return torchparity.Target(nn.Linear(16, 16, bias=False), (torch.randn(5, 2, 16),), dynamic_axes=axes)

class WrongWhenLarge:
    def prepare(self, request):
        return lambda x: request.module(x) + (len(x) > 4)
"""
WEIGHT_BYTES = 4 * (64 * 256 + 256 + 2 * 256 + 256 * 8 + 8)


@pytest.fixture
def sweep(tmp_path, monkeypatch, collector):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("swept.py").write_text(MODELS)
    threads = torch.get_num_threads()

    def run(model, mode, *batches, axes=None, preflight=False, **settings):
        """The results, by ascending batch size."""
        model = f"swept.py:{model}" if f"def {model}(" in MODELS else model
        points = [Point(model, mode, batch) for batch in batches]
        experiment = plan.experiment(points, SweepOptions(repeat=1, **axes or {}, **settings), Config())
        sizes = {"threads": 1, "shared_threads": 1, "memory": 2**32}
        line = collector()
        task = Task(
            entry="", cases=experiment.cases, settings=experiment.settings, out=tmp_path, scratch=tmp_path, **sizes
        )
        if preflight:
            return worker.preflight(task)
        worker.run(task, line)
        return sorted(line.results, key=lambda result: result.batch_size)

    yield run
    torch.set_num_threads(threads)
    for name in [name for name in sys.modules if name.rstrip("_") == "swept"]:
        del sys.modules[name]


def statuses(results):
    return [result.status for result in results]


def assert_exact(results):
    assert set(statuses(results)) == {"pass"}, [result.detail for result in results]
    for result in results:
        assert result.data.predicted_peak_bytes == result.data.measured_peak_bytes


def test_alexnet_matches_the_published_figure(sweep):
    small, published, large = sweep("alexnet", "training", 2, 32, 8192, predict_only=True)
    assert published.data.predicted_peak_bytes / 2**30 == pytest.approx(0.5618, rel=0.02)
    assert published.data.breakdown["parameters"] == 4 * 61_100_840
    assert (published.data.prediction, large.data.prediction) == ("scaled", "traced")
    (traced,) = sweep("alexnet", "training", 32, predict_only=True)
    assert traced.data.breakdown == published.data.breakdown
    assert "--predict-only" in small.detail and "memory budget is 4 GiB" in large.detail


def test_the_largest_batch_is_the_last_that_fits(sweep):
    largest = sweep("net", "training", 8, memory_budget="1MB", predict_only=True)[0].data.largest_batch
    fits, beyond = sweep("net", "training", largest, largest + 1, memory_budget="1MB")
    assert statuses([fits, beyond]) == ["pass", "predicted"]
    assert fits.data.measured_peak_bytes <= 10**6 < beyond.data.predicted_peak_bytes
    assert fits.data.throughput == pytest.approx(1000 * largest / fits.performance.eager_samples_ms[0])
    assert sweep("net", "training", 8, memory_budget="100B")[0].data.largest_batch == 0


@pytest.mark.parametrize(("optimizer", "copies"), [("sgd", 0), ("momentum", 1), ("adam", 2)])
def test_optimizer_state_is_counted(sweep, optimizer, copies):
    results = sweep("net", "training", 2, 512, axes={"optimizer": optimizer})
    assert_exact(results)
    assert results[1].data.breakdown["optimizer_state"] == pytest.approx(copies * WEIGHT_BYTES, abs=24)
    assert results[0].data.breakdown["gradients"] == WEIGHT_BYTES


@pytest.mark.parametrize(("dtype", "share"), [("bfloat16", 0.5), ("amp_bf16", 1)])
def test_dtypes(sweep, dtype, share):
    (result,) = sweep("net", "training", 64, axes={"dtype": [dtype]})
    assert result.data.breakdown["parameters"] == share * WEIGHT_BYTES
    assert result.data.predicted_peak_bytes == pytest.approx(result.data.measured_peak_bytes, rel=0.02)
    assert result.data.predicted_peak_bytes < sweep("net", "training", 64)[0].data.predicted_peak_bytes * 1.2


def test_memory_that_grows_with_the_square_of_the_batch(sweep):
    results = sweep("pairs", "inference", 2, 700, 1000)
    assert_exact(results)
    assert results[0].data.largest_batch is None


def test_a_rejected_batch_is_a_row_with_the_reason(sweep):
    rejected, fine = sweep("net", "training", 1, 2)
    assert statuses([rejected, fine]) == ["skipped", "pass"]
    assert "more than 1 value per channel" in rejected.detail


@pytest.mark.parametrize(
    ("model", "status", "reason"),
    [
        ("broken", "eager_fail_to_run", "[7, 7, 7]"),
        ("frozen", "eager_fail_to_run", "no output has a gradient"),
        ("unbuildable", "model_fail_to_load", "no checkpoint"),
        ("huge_and_reads", "eager_fail_to_run", "too large to run for a prediction"),
    ],
)
def test_a_model_that_runs_at_no_size_fails(sweep, model, status, reason):
    results = sweep(model, "training", 2, 64, predict_only=True)
    assert statuses(results) == [status] * 2
    assert all(reason in result.detail for result in results)


def test_a_users_model_is_predicted_without_being_allocated(sweep):
    (result,) = sweep("huge", "inference", 4)
    assert result.status == "predicted" and not result.data.prediction_allocated
    assert result.data.breakdown["parameters"] == 4 * (2**40 + 2**20)


@pytest.mark.parametrize(
    ("model", "method", "allocated"),
    [("reads", "small_run", True), ("lazy", "traced", True), ("moved", "traced", True), ("cached", "traced", False)],
)
def test_models_that_need_real_tensors(sweep, model, method, allocated):
    results = sweep(model, "training", 2, 300)
    assert_exact(results)
    assert (results[1].data.prediction, results[1].data.prediction_allocated) == (method, allocated)


def test_a_model_whose_steps_vary_is_predicted_on_the_high_side(sweep):
    (result,) = sweep("filters", "inference", 64)
    assert 1 <= result.data.predicted_peak_bytes / result.data.measured_peak_bytes < 1.5


def test_declared_axes_are_used(sweep):
    results = sweep("steps_first", "inference", 3, axes={"seq_len": 7})
    assert_exact(results)
    assert results[0].data.breakdown["activations"] == 2 * 4 * 7 * 3 * 16


def test_a_point_beyond_the_time_budget_is_not_run(sweep):
    (result,) = sweep("net", "inference", 64, time_budget=1e-9)
    assert result.status == "predicted" and "time budget" in result.detail
    assert result.data.latency_ms is None


def test_a_budget_above_the_free_memory_does_not_kill_the_machine(sweep):
    (result,) = sweep("huge", "inference", 4, memory_budget="1PiB")
    assert result.status == "predicted" and "is free" in result.detail
    assert budget.free_memory(torch.device("cpu")) < 2**42


def test_a_wrong_back_end_gets_no_speed(sweep):
    right, wrong = sweep("net", "inference", 2, 8, axes={"backend": ["swept.py:WrongWhenLarge"]})
    assert statuses([right, wrong]) == ["pass", "fail_accuracy"]
    assert right.data.throughput > 0 and right.performance.backend_samples_ms
    assert wrong.performance is None and wrong.data.throughput is None and wrong.data.predicted_peak_bytes


@pytest.mark.parametrize(
    ("backend", "mode", "status"),
    [
        ("torchscript-onnx", "inference", "pass"),
        ("torchscript-onnx", "training", "skipped"),
        ("aot_eager", "training", "pass"),
    ],
)
def test_built_in_back_ends(sweep, backend, mode, status):
    (result,) = sweep("net", mode, 16, axes={"backend": [backend]})
    assert result.status == status, result.detail
    assert (result.accuracy is not None) == (result.data.latency_ms is not None) == (status == "pass")


@pytest.mark.parametrize(
    ("model", "mode"), [("transformer", "training"), ("squeezenet", "inference"), ("timm:test_vit", "inference")]
)
def test_library_models_are_predicted_exactly(sweep, model, mode):
    assert_exact(sweep(model, mode, 1, time_budget=600))


def test_a_model_folder_is_predicted_from_its_config(sweep):
    sizes = {"hidden_size": 32, "ffn_dim": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 99}
    transformers.OPTForCausalLM(transformers.OPTConfig(**sizes)).save_pretrained("tiny")
    (result,) = sweep("hf:tiny", "training", 4, axes={"seq_len": 32}, time_budget=600)
    assert (result.weights, result.data.prediction_allocated) == ("pretrained", False)
    assert result.data.predicted_peak_bytes == pytest.approx(result.data.measured_peak_bytes, rel=0.02)


def test_text_length(sweep):
    short, too_long = (sweep("bert", "inference", 2, 3, axes={"seq_len": n}, predict_only=True)[0] for n in (8, 513))
    assert short.data.breakdown["activations"] < 10**6
    assert (too_long.status, too_long.detail) == ("skipped", "the model takes at most 512 tokens")


@pytest.mark.parametrize(("model", "billions"), [("opt-350m", 0.331), ("opt-66b", 65.7), ("xlmr", 0.278)])
def test_sizes_are_the_published_ones(model, billions):
    module = sweep_models.outline(model, CaseOptions(batch_size=2)).module
    assert sum(value.numel() for value in module.parameters()) / 1e9 == pytest.approx(billions, rel=0.002)


def test_a_detector_gets_ground_truth_in_training():
    detector = sweep_models.OneBoxAnImage(lambda images, truth=None: (len(images), truth))
    assert detector.eval()(torch.zeros(3, 3, 8, 8)) == (3, None)
    assert [truth["boxes"].tolist() for truth in detector.train()(torch.zeros(2, 3, 8, 8))[1]] == [[[2, 2, 6, 6]]] * 2


def test_the_preflight_refuses_what_is_not_there(sweep):
    with pytest.raises(UsageError, match="unknown back end 'inductr'"):
        sweep("net", "inference", 1, axes={"backend": ["inductr"]}, preflight=True)
    for model in (name for name, entry in catalogue.entries("sweep").items() if entry.library == "torchaudio"):
        missing = importlib.util.find_spec("torchaudio") is None
        with pytest.raises(UsageError, match="needs torchaudio") if missing else nullcontext():
            sweep(model, "inference", 1, preflight=True)


def test_the_report_answers_both_questions(sweep, tmp_path, capsys):
    results = sweep("net", "training", 1, 2, 64, 10**6, memory_budget="1MB")
    for index, throughput in ((1, 20.0), (2, 10.0)):
        data = results[index].data.model_copy(update={"throughput": throughput})
        results[index] = results[index].model_copy(update={"data": data})
    run = Run(tmp_path, None, None, results[::-1])
    report.write_all(run)
    points, summary = (list(csv.DictReader((tmp_path / n).read_text().splitlines())) for n in report.file_names([]))
    assert [(row["batch_size"], row["status"]) for row in points] == list(
        zip(["1", "2", "64", "1000000"], ["skipped", "pass", "pass", "predicted"], strict=True)
    )
    uses = ("parameters", "buffers", "activations", "gradients", "optimizer_state")
    assert sum(int(points[2][f"{use}_bytes"]) for use in uses) == int(points[2]["predicted_peak_bytes"])
    assert [(row["largest_swept_batch"], row["best_batch"]) for row in summary] == [("64", "2")]
    assert 64 < int(summary[0]["largest_batch"]) < 10**6
    for copies in (1, 20):
        capsys.readouterr()
        run.results = list(itertools.chain(*[results] * copies))
        report.show(run, gate.judge(run))
        shown = capsys.readouterr().out
        assert "rejects this batch size" in shown and "fastest batch" in shown
        assert ("measured" in shown) == (copies == 1)
