"""Real training, in process, with back ends that are cheap to compile."""

import contextlib
import os
from unittest import mock

import pytest
import torch
from PIL import Image

from torchparity.common.errors import UsageError
from torchparity.report.sections import training
from torchparity.results import gate
from torchparity.results.record import Result, Status
from torchparity.results.store import Run
from torchparity.runner.channel import Channel, Task
from torchparity.workflows.finetune import plan, worker
from torchparity.workflows.finetune.options import FinetuneOptions
from torchparity.workflows.finetune.tasks import IMAGES, LANGUAGE, TEXT

BACKENDS = """
import torch

class Corrupt(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, change):
        ctx.change = change
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.change(gradient), None

def corrupting(change):
    def corrupt(x):
        return Corrupt.apply(x, change) if isinstance(x, torch.nn.Parameter) and x.dim() > 1 else x
    return lambda graph, example: lambda *inputs: graph(*map(corrupt, inputs))

too_large = corrupting(lambda gradient: gradient * 1.001)
rolled = corrupting(lambda gradient: gradient.roll(1, 0))

def upcasting(graph, example):
    return lambda *inputs: [output.float() for output in graph(*inputs)]

def broken(graph, example):
    raise RuntimeError("no kernel for this")
"""


@pytest.fixture(autouse=True)
def as_found():
    """A worker is free to change its process."""
    threads = torch.get_num_threads()
    with mock.patch.dict(os.environ):
        yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def backends(tmp_path_factory):
    path = tmp_path_factory.mktemp("backends") / "training_backends.py"
    path.write_text(BACKENDS)
    return path


def task_of(folder, backend="eager", task=IMAGES, dtype="float32", **more):
    more = {"seeds": 2, "steps": 20, "batch_size": 16, "eval_examples": 64} | more
    choice = FinetuneOptions(task=[task], dtype=[dtype], backend=[backend], **more)
    planned, sizes = plan.experiment(choice), {"threads": 1, "shared_threads": 1, "memory": 0}
    return Task(entry="", cases=planned.cases, settings=planned.settings, out=folder, scratch=folder, **sizes)


def train(*arguments, **more):
    task = task_of(*arguments, **more)
    worker.preflight(task)
    result = worker.run_case(task, Channel(None))
    return Result.model_validate_json(result.model_dump_json())


def shown(result, capsys):
    run = Run(None, None, None, [result])
    capsys.readouterr()
    training.show_finetune(run, gate.Gate([], {}))
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("task", "dtype", "steps"), [(IMAGES, "amp_fp16", 20), (TEXT, "float32", 60), (LANGUAGE, "float32", 50)]
)
def test_eager_against_eager_passes_and_the_default_learns(tmp_path, capsys, task, dtype, steps):
    result = train(tmp_path, "eager", task, dtype, steps=steps)
    curves, figures = result.data.curves, result.data.metrics
    assert result.status == Status.PASS, result.detail
    assert curves["eager seed 1"] == curves["compiled seed 1"] != curves["eager seed 2"]
    assert len(curves["compiled seed 2"]) == steps
    if task == LANGUAGE:
        assert figures["compiled perplexity"] < 0.8 * figures["chance perplexity"]
    else:
        assert figures["compiled accuracy"] > figures["chance accuracy"] + 0.15
    assert ("compiled f1" in figures) == (task == TEXT)
    assert result.compilation.stats["unique_graphs"] == 2, "one graph trains and one evaluates, for all seeds"
    assert figures["compiled train first ms"] > 0 and figures["compiled eval steady ms"] > 0
    assert "built-in data, with no download" in shown(result, capsys)


@pytest.mark.parametrize(("name", "dtype"), [("too_large", "float32"), ("rolled", "amp_fp16")])
def test_a_back_end_that_corrupts_gradients_is_caught(tmp_path, backends, name, dtype):
    result = train(tmp_path, f"{backends}:{name}", dtype=dtype, steps=10)
    assert result.status == Status.FAIL_ACCURACY and "part in 2 of 2" in result.detail
    assert result.data.curves["eager seed 1"][0] == result.data.curves["compiled seed 1"][0]


def test_a_run_that_learns_nothing_cannot_pass(tmp_path):
    result = train(tmp_path, learning_rate=1e-9, steps=3)
    assert result.status == Status.INCONCLUSIVE and "learned nothing" in result.detail


def test_a_compiler_that_was_not_in_use_fails(tmp_path, capsys):
    with torch.compiler.set_stance("force_eager"):
        result = train(tmp_path, steps=1)
    assert result.status == Status.FAIL_TO_RUN and "captured no graph" in result.detail
    assert "fail_to_run" in shown(result, capsys)


def test_a_precision_that_was_not_in_use_fails(tmp_path, backends, monkeypatch):
    result = train(tmp_path, f"{backends}:upcasting", dtype="amp_bf16", steps=1)
    assert result.status == Status.FAIL_TO_RUN and "did not use eager's precision" in result.detail
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    assert train(tmp_path, dtype="amp_fp16").detail == "amp_fp16 was not in use: the layers computed in float32"


def test_a_back_end_that_raises_fails_at_compile(tmp_path, backends):
    result = train(tmp_path, f"{backends}:broken", steps=1)
    assert (result.status, result.stage) == (Status.FAIL_TO_RUN, "compile") and "no kernel for this" in result.detail


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Small models of transformers in folders, and data for them."""
    import transformers

    root, words = tmp_path_factory.mktemp("saved"), ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad"]
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=len(words), max_position_embeddings=16, **sizes)
    transformers.BertModel(config).save_pretrained(root / "bert")
    transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(root / "bert")
    transformers.ViTModel(transformers.ViTConfig(image_size=8, patch_size=4, **sizes)).save_pretrained(root / "vit")
    transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(root / "vit")
    (root / "reviews.csv").write_text("text,label\n" + "good good,yes\nbad,no\n" * 20)
    for number in range(12):
        (root / "pictures" / str(number % 3)).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (10, 12)).save(root / "pictures" / str(number % 3) / f"{number}.png")
    return root


@pytest.mark.nightly
def test_a_saved_model_is_fine_tuned_on_a_local_file(tmp_path, saved):
    given = {"model": str(saved / "bert"), "dataset": str(saved / "reviews.csv"), "seq_len": 6}
    result = train(tmp_path, task=TEXT, steps=40, batch_size=8, learning_rate=0.03, **given)
    assert result.status == Status.PASS, result.detail
    assert result.weights == "pretrained, but seeded in classifier"


def test_a_saved_image_model_gets_its_own_processor_and_a_new_head(tmp_path, saved):
    from torchparity.workflows.finetune import problem
    from torchparity.workflows.finetune.tasks import Setup

    case = task_of(tmp_path, model=str(saved / "vit"), dataset=str(saved / "pictures")).cases[0]
    loaded = problem.load(Setup.of(case))
    assert loaded.family.build(loaded.classes)[0](**loaded.train.batch([0, 1])[0]).shape == (2, 3)


@pytest.mark.parametrize(
    ("task", "model", "message"),
    [
        (TEXT, "bert", "takes at most 16 tokens"),
        (LANGUAGE, "bert", "is a masked language model"),
        (TEXT, "vit", "cannot use for text_classification"),
        (TEXT, "pictures", "is not a model folder"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_before_training(tmp_path, saved, task, model, message):
    with pytest.raises(UsageError, match=message):
        worker.preflight(task_of(tmp_path, task=task, model=str(saved / model), dataset=str(saved / "reviews.csv")))
