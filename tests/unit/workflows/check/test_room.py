import pytest
import torch
import transformers
from torch import nn, randn

from torchparity.backends import registry
from torchparity.calls import weight_files
from torchparity.models import loading
from torchparity.report import advice
from torchparity.results import provenance
from torchparity.results.failure import CaseFailed
from torchparity.runner import machine
from torchparity.runner.channel import Task
from torchparity.workflows.check import room, worker
from torchparity.workflows.check.options import CheckOptions
from torchparity.workflows.check.plan import Planner

WEIGHTS = 2**22  # bytes


class Wide(nn.Module):
    def __init__(self, is_wrong):
        super().__init__()
        self.layer, self.is_wrong = nn.Linear(1024, 1024, bias=False), is_wrong

    def forward(self, x):
        return self.layer(x.clamp(max=50) if self.is_wrong and torch.onnx.is_in_onnx_export() else x)


def sound():
    return Wide(False), (randn(2, 1024),)


def wrong_on_large_values():
    return Wide(True), (randn(2, 1024),)


@pytest.fixture
def task(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(weight_files, "LARGE_MODEL", WEIGHTS)
    monkeypatch.setattr(room, "_has_disk", lambda: True)

    def make(target, free, **options):
        monkeypatch.setattr(machine, "free_memory", lambda: int(free))
        planner = Planner(CheckOptions(targets=[target], **{"backend": ["torchscript-onnx"]} | options))
        facts = {"out": tmp_path, "scratch": tmp_path, "threads": 1, "shared_threads": 1, "memory": int(free)}
        return Task(entry="", cases=planner.cases, settings=planner.experiment().settings, **facts)

    return make


@pytest.fixture
def results(task, collector):
    def run(name, free, **options):
        worker.run(task(f"{__file__}:{name}", free, **options), channel := collector())
        return channel.results

    return run


def test_only_the_back_end_that_cannot_fit_is_refused(results):
    refused, compiled = results("sound", 2 * WEIGHTS, backend=["torchscript-onnx", "eager"], search="off")
    assert (refused.status, refused.stage) == ("OOM", "plan")
    assert "4 MiB of weights on this back end takes at least 12 MiB, and 8 MiB are free" in refused.detail
    assert "smaller input does not help" in advice.for_result(refused)
    assert compiled.backend == "eager" and compiled.accuracy


def test_the_emulation_of_half_precision_counts(results):
    (refused,) = results("sound", 1.25 * WEIGHTS, backend=["dynamo-onnx"], dtype=["float16"])
    assert "2 MiB of weights on this back end takes at least 6 MiB" in refused.detail


def test_an_existing_file_counts_by_its_own_size(results, tmp_path):
    torch.onnx.export(nn.ReLU(), sound()[1], tmp_path / "small.onnx", dynamo=False)
    (result,) = results("sound", WEIGHTS / 2, backend=[], onnx=[tmp_path / "small.onnx"])
    assert result.status == "fail_accuracy"


def test_temporary_files_in_memory_make_no_room(results, monkeypatch):
    monkeypatch.setattr(room, "_has_disk", lambda: False)
    (refused,) = results("sound", 3.5 * WEIGHTS)
    assert "at least 16 MiB" in refused.detail and "With TMPDIR on a disk, it would take 12 MiB" in refused.detail


@pytest.mark.parametrize(("name", "status"), [("sound", "pass"), ("wrong_on_large_values", "fail_accuracy")])
def test_a_model_in_files_gets_the_same_check(results, name, status):
    (roomy,), (tight,) = results(name, 100 * WEIGHTS), results(name, 3.5 * WEIGHTS)
    assert roomy.status == tight.status == status
    assert room.IN_FILES in tight.accuracy.notes and room.IN_FILES not in roomy.accuracy.notes
    assert tight.accuracy.model_copy(update={"notes": roomy.accuracy.notes}) == roomy.accuracy


def same(model):
    return model


def rescaled(model):
    model.layer.weight.data *= 1.01
    return model


@pytest.mark.parametrize(("name", "status"), [("same", "pass"), ("rescaled", "fail_accuracy")])
def test_room_is_made_for_the_copy_that_a_candidate_gets(results, name, status):
    (result,) = results("sound", 1.5 * WEIGHTS, backend=[], candidate=[f"{__file__}:{name}"])
    assert room.IN_FILES in result.accuracy.notes
    assert result.status == status, result.detail


def test_weights_in_files_keep_their_layout_and_their_shared_memory(monkeypatch):
    monkeypatch.setattr(weight_files, "LARGE_MODEL", 0)
    whole = randn(200, 200)
    before, weights = whole.clone(), [nn.Parameter(whole.T), whole[3:, ::2]]
    files = weight_files.InFiles(weights)
    assert files.bytes == whole.nbytes and all(each.untyped_storage().filename for each in weights)
    files.bring_back()
    assert not any(each.untyped_storage().filename for each in weights)
    assert weights[0].stride() == (1, 200) and torch.equal(weights[0], before.T)
    weights[0].data.neg_()
    assert torch.equal(weights[1], -before[3:, ::2])


def test_eager_is_never_timed_from_files(task, collector, monkeypatch):
    both = task(f"{__file__}:sound", 3.5 * WEIGHTS, scenario=["accuracy", "performance"])
    monkeypatch.setattr(machine, "free_memory", lambda: WEIGHTS // 2)
    worker.run(both, channel := collector())
    assert [(each.status, each.stage) for each in channel.results] == [("pass", "compare"), ("OOM", "timing")]


@pytest.fixture
def saved(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2**15, **sizes)).save_pretrained(tmp_path / "m")
    return "hf:m"


def test_a_saved_model_that_cannot_fit_is_never_loaded(task, saved):
    small = task(saved, 3 * 2**20)
    with pytest.raises(CaseFailed, match=r"not built: .* takes at least 4 MiB, and 3 MiB are free"):
        worker.load(small.cases[0], registry.create("torchscript-onnx"), small)


def test_a_large_model_is_loaded_in_half_precision_and_can_be_resumed(task, saved, monkeypatch):
    monkeypatch.setattr(worker, "_LARGE_MODEL", 0)
    sources = {}
    monkeypatch.setattr(provenance, "is_recording", lambda: True)
    monkeypatch.setattr(provenance, "note", sources.__setitem__)
    monkeypatch.setattr(provenance, "recorded", lambda: dict(sources))
    small = task(saved, 3 * 2**20, backend=["eager"], dtype=["bfloat16"])
    assert worker.load(small.cases[0], registry.create("eager"), small).module.dtype == torch.bfloat16
    source, known = sources.popitem()
    assert loading.current_fingerprint(source, 0) == known
