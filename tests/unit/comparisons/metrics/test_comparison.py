"""The statistical verdict on real data."""

import json

import numpy as np
import pytest
import scipy.stats
import tokenizers
import torch
import transformers
from torch import nn, randn

from torchparity import Target, assert_parity
from torchparity.backends import user
from torchparity.check.pipeline import Workspace, run_check
from torchparity.common.errors import UsageError
from torchparity.comparisons.metrics import formulas, requirement
from torchparity.comparisons.metrics.pair import Pair
from torchparity.models import loading
from torchparity.models.case_options import CaseOptions
from torchparity.results import signature


def batches(count):
    return [(randn(8, 16),) for _ in range(count // 8)]


def noisy(model, size):
    generator = torch.Generator().manual_seed(1)
    return lambda *args: (out := model(*args)) + size * torch.randn(out.shape, generator=generator)


def test_each_metric_is_what_its_name_says():
    eager, got, labels = randn(6, 1, 9), randn(6, 1, 9), torch.arange(6)
    pair = Pair(eager, got, torch.ones(6, 1, 1, dtype=torch.bool), labels=labels, next_tokens=labels[:, None])
    a, b, functional = eager[:, 0], got[:, 0], nn.functional
    wanted = {
        "agreement": a.argmax(1) == b.argmax(1),
        "top3_overlap": [
            len({*x.topk(3).indices.tolist()} & {*y.topk(3).indices.tolist()}) / 3 for x, y in zip(a, b, strict=True)
        ],
        "kl": functional.kl_div(b.log_softmax(1), a.softmax(1), reduction="none").sum(1),
        "cosine": torch.cosine_similarity(a, b),
        "snr": 10 * (a.square().sum(1) / (a - b).square().sum(1)).log10(),
        "rank_correlation": [scipy.stats.spearmanr(x, y).statistic for x, y in zip(a, b, strict=True)],
        "accuracy_change": (b.argmax(1) == labels).int() - (a.argmax(1) == labels).int(),
        "perplexity_ratio": functional.cross_entropy(b, labels, reduction="none")
        - functional.cross_entropy(a, labels, reduction="none"),
    }
    for name, values in wanted.items():
        torch.testing.assert_close(formulas.values(name, pair), torch.as_tensor(values).double(), atol=1e-5, rtol=1e-5)


def test_the_interval_decides_and_says_how_many_examples_would(check):
    model = nn.Linear(16, 16)

    def outcome(size, count, asked):
        return check(model, randn(8, 16), backend=noisy(model, size), data=batches(count), require=(asked,))

    assert outcome(0.01, 64, "cosine>=0.98").status == "pass"
    assert "which misses cosine>=0.98" in outcome(0.3, 64, "cosine>=0.98").detail
    few = outcome(1e-6, 64, "agreement>=0.99")
    assert few.status == "inconclusive" and "about 380 examples would" in few.detail
    assert outcome(1e-6, 384, "agreement>=0.99").status == "pass"


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (lambda y: y[:, :-1], "has shape"),
        (lambda y: y.where(y < y.max(), torch.nan), "NaN"),
        (lambda y: [y], "is a list"),
    ],
)
def test_structure_shapes_and_new_nans_still_fail(check, wrong, words):
    outcome = check(torch.tanh, randn(8, 16), backend=lambda x: wrong(x.tanh()), data=batches(16), require=("snr>=1",))
    assert outcome.status == "fail_accuracy" and words in outcome.detail


def test_every_float_output_counts_unless_one_is_chosen(check):
    options = {"data": batches(32), "require": ("cosine>=0.99",), "backend": lambda x: {"a": x.sin(), "b": x}}
    assert check(lambda x: {"a": x.sin(), "b": -x}, randn(8, 16), **options).status == "fail_accuracy"
    assert check(lambda x: {"a": x.sin(), "b": -x}, randn(8, 16), outputs=("a",), **options).status == "pass"


def test_a_requirement_that_could_not_fail_is_no_pass(check):
    assert check(torch.ones_like, randn(8, 16), data=batches(32), require=("cosine>=0.9",)).status == "inconclusive"
    for text, words in (
        ("kl>=0", "never fail"),
        ("cosine>=98", "never pass"),
        ("cosin>=.9", "'cosine'"),
        ("kl", "takes"),
        ("cosine<=0.99", "Did you mean cosine>=0.99"),
        ("kl>=0.01", "Did you mean kl<=0.01"),
        ("p95(cosine)>=0.99", r"only the best 5% .* write p5\(cosine\)>=0.99"),
        ("p1(kl)<=0.1", r"write p99\(kl\)<=0.1"),
        ("median(kl)<=1", "percentile"),
    ):
        with pytest.raises(UsageError, match=words):
            requirement.parse(text)


def test_without_a_requirement_each_example_gets_the_exact_rule(check):
    data = [*batches(16), (torch.full((8, 16), 77.0) + randn(8, 16),)]
    outcome = check(torch.sin, randn(8, 16), backend=lambda x: x.sin() + ((x > 70).all() & (x < 90).all()), data=data)
    assert "the data, input 3" in outcome.detail and outcome.accuracy.quality.examples == 24


def saved_bert(kind, tmp_path):
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: n for n, w in enumerate(["?", "_", "good", "bad", "film"])}, "?")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_").save_pretrained(tmp_path)
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "vocab_size": 9,
    }
    config = transformers.BertConfig(max_position_embeddings=8, id2label={0: "NO", 1: "YES"}, **sizes)
    kind(config).save_pretrained(tmp_path)


def test_texts_get_the_models_own_tokenizer_and_long_ones_are_counted(tmp_path):
    saved_bert(transformers.BertForSequenceClassification, tmp_path)
    (tmp_path / "a.csv").write_text("text,label\n" + "good film,yes\nbad film,no\n" * 3 + "bad " * 20 + ",no\n")
    options = CaseOptions(data=str(tmp_path / "a.csv"), require=("kl<=0.001",), batch_size=2)
    same = user.adopt(type("Same", (), {"prepare": lambda self, request: request.module})())
    outcome = run_check(loading.load(f"hf:{tmp_path}", options), same, options, Workspace(tmp_path / "out"))
    assert (outcome.status, outcome.accuracy.quality.examples) == ("pass", 7), outcome.detail
    assert "1 texts were truncated to 8 tokens" in outcome.accuracy.notes
    assert "accuracy_change" in [metric.name for metric in outcome.accuracy.quality.metrics]


def test_assert_parity_takes_a_file_data_and_requirements(tmp_path):
    model, path = nn.Linear(16, 16).eval(), tmp_path / "half.onnx"
    torch.onnx.export(model.half(), randn(8, 16).half(), path, dynamo=False)
    target = Target(
        model.float(), (randn(8, 16),), preprocess=lambda texts: torch.tensor([[*map(float, t.split())] for t in texts])
    )
    (tmp_path / "a.txt").write_text("\n".join(" ".join(map(str, row)) for row in randn(21, 16).tolist()))
    measured = assert_parity(target, onnx=path, data=tmp_path / "a.txt", require="cosine>=0.9999")
    cosine = measured[str(path)].quality.metrics[0]
    assert cosine.name == "cosine" and 0.9999 < cosine.value < 1
    with pytest.raises(AssertionError, match="misses snr>=100"):
        assert_parity(target, onnx=path, data=iter(batches(32)), require="snr>=100")


@pytest.mark.parametrize(
    ("mode", "pooled"),
    [("mean_tokens", lambda rows: rows.mean(0)), ("cls_token", lambda rows: rows[0]), ("lasttoken", lambda r: r[-1])],
)
def test_a_model_of_sentence_transformers_gets_its_own_pooling(tmp_path, mode, pooled):
    saved_bert(transformers.BertModel, tmp_path)
    modules = [{"path": "1", "type": f"sentence_transformers.models.{kind}"} for kind in ("Pooling", "Normalize")]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    (tmp_path / "1").mkdir()
    (tmp_path / "1/config.json").write_text(
        json.dumps({f"pooling_mode_{mode}": True, "pooling_mode_max_tokens": False})
    )
    postprocess = loading.load(f"hf:{tmp_path}", CaseOptions(require=("snr>=9",))).target.postprocess
    tokens, mask = randn(2, 4, 8), torch.tensor([[1, 1, 1, 0], [0, 0, 1, 1]])
    wanted = nn.functional.normalize(torch.stack([pooled(tokens[0, :3]), pooled(tokens[1, 2:])]))
    found = postprocess({"last_hidden_state": tokens}, {"attention_mask": mask})
    torch.testing.assert_close(found["sentence_embedding"], wanted)


def test_the_postprocess_runs_on_both_sides_and_its_result_is_judged(check):
    model = nn.Linear(16, 4)

    def outcome(postprocess, backend, asked="snr>=60"):
        target = Target(model, (randn(8, 16),), postprocess=postprocess)
        return check(target, backend=backend, data=batches(80), require=(asked,))

    def words(logits):
        return ["abcd"[index] for index in logits.argmax(1)]

    assert outcome(lambda y: y.softmax(1), lambda x: model(x) + 5).status == "pass"
    assert "snr of out.top" in outcome(lambda y, given: {"top": y * given["input"][:, :4]}, noisy(model, 0.1)).detail
    assert outcome(words, lambda x: 2 * model(x), "agreement>=0.9").status == "pass"
    assert "misses agreement" in outcome(words, lambda x: -model(x), "agreement>=0.9").detail
    assert "has shape" in outcome(lambda y: y[y > 0], lambda x: model(x) + 1).detail
    assert "postprocess raised KeyError" in outcome(lambda y: {}["logits"], model).detail


def test_metrics_across_the_examples_are_what_their_names_say(check):
    data = batches(64)
    inputs = torch.cat([x for (x,) in data])

    def measured(function, asked):
        outcome = check(
            function, *data[0], backend=lambda x: function(x + x.roll(1, 1) / 3), data=data, require=(asked,)
        )
        return outcome.accuracy.quality.metrics[0].value, function(inputs), function(inputs + inputs.roll(1, 1) / 3)

    value, *scores = measured(lambda x: x[:, 0].round(decimals=1), "rank_correlation>=0.5")
    assert value == pytest.approx(scipy.stats.spearmanr(*scores).statistic)
    value, *vectors = measured(torch.tanh, "recall@3>=0.5")
    ours, theirs = (torch.cosine_similarity(each[:, None], each, dim=2).topk(4).indices[:, 1:] for each in vectors)
    assert value == pytest.approx(np.mean([np.isin(a, b).mean() for a, b in zip(ours, theirs, strict=True)]))


def test_a_metric_of_the_users_own(check, tmp_path):
    source = "def Gap(a, b): return (a - b).abs().max()\ndef blind(a, b): return 0\ndef broken(a): ...\n"
    (tmp_path / "mine.py").write_text(source)

    def outcome(name, size):
        asked = (f"{tmp_path}/mine.py:{name}<=0.01",)
        return check(torch.tanh, randn(8, 16), backend=noisy(torch.tanh, size), data=batches(32), require=asked)

    assert outcome("Gap", 0.001).status == "pass"
    assert "which misses" in outcome("Gap", 0.02).detail
    assert outcome("blind", 0.001).status == "inconclusive" and "could not have failed" in outcome("blind", 0).detail
    assert "mine.py:broken gave no number" in outcome("broken", 0).detail


@pytest.mark.parametrize(
    ("labels", "status", "words"),
    [
        (lambda right: right, "pass", ""),
        (lambda right: right + 1, "model_fail_to_load", "the label 4 at"),
        (lambda right: right - 1, "model_fail_to_load", "labels that name classes"),
        (lambda right: (right + 1) % 4, "inconclusive", "the labels may not be the model's classes"),
    ],
)
def test_labels_must_be_the_models_classes(check, tmp_path, labels, status, words):
    model, x = nn.Linear(16, 4), randn(128, 16)
    np.savez(tmp_path / "a.npz", input=x.numpy(), label=labels(model(x).argmax(1)).numpy())
    outcome = check(model, x[:16], data=str(tmp_path / "a.npz"), require=("accuracy_change>=-0.05",))
    assert outcome.status == status and words in outcome.detail


def test_a_recorded_miss_excuses_only_about_that_value(check):
    data = batches(32)

    def recorded(size):
        outcome = check(torch.tanh, *data[0], backend=noisy(torch.tanh, size), data=data, require=("cosine>=0.999",))
        return outcome.cause.signature

    assert not signature.news(recorded(0.05), recorded(0.052)) and not signature.news(recorded(0.05), recorded(0.04))
    assert signature.news(recorded(0.05), recorded(0.08))
