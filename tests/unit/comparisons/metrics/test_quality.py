"""The statistical verdict on real data."""

import pytest
import tokenizers
import torch
import transformers
from torch import nn, randn

from torchparity import Target, assert_parity
from torchparity.backends import user
from torchparity.check.pipeline import Workspace, run_check
from torchparity.common.errors import UsageError
from torchparity.comparisons.metrics import requirement
from torchparity.comparisons.metrics.formulas import Pair
from torchparity.models import loading
from torchparity.models.case_options import CaseOptions


def batches(count):
    return [(randn(8, 16),) for _ in range(count // 8)]


def noisy(model, size):
    generator = torch.Generator().manual_seed(1)
    return lambda *args: (out := model(*args)) + size * torch.randn(out.shape, generator=generator)


def test_each_metric_is_what_its_name_says():
    eager, got, labels = randn(6, 1, 9), randn(6, 1, 9), torch.arange(6)
    pair = Pair(eager, got, torch.ones(6, 1, dtype=torch.bool), labels, labels[:, None])
    a, b, functional = eager[:, 0], got[:, 0], nn.functional
    wanted = {
        "agreement": a.argmax(1) == b.argmax(1),
        "top3_overlap": [
            len({*x.topk(3).indices.tolist()} & {*y.topk(3).indices.tolist()}) / 3 for x, y in zip(a, b, strict=True)
        ],
        "kl": functional.kl_div(b.log_softmax(1), a.softmax(1), reduction="none").sum(1),
        "cosine": torch.cosine_similarity(a, b),
        "snr": 10 * (a.square().sum(1) / (a - b).square().sum(1)).log10(),
        "accuracy_change": (b.argmax(1) == labels).int() - (a.argmax(1) == labels).int(),
        "perplexity_ratio": functional.cross_entropy(b, labels, reduction="none")
        - functional.cross_entropy(a, labels, reduction="none"),
    }
    for name, values in wanted.items():
        torch.testing.assert_close(pair.values(name), torch.as_tensor(values).double(), atol=1e-5, rtol=1e-5)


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


def test_padding_is_left_out(check):
    data = [(randn(8, 6, 4), torch.arange(6) < torch.randint(2, 6, (8, 1))) for _ in range(3)]
    options = {"data": data, "require": ("cosine>=0.999",)}

    def damaged(where):
        return lambda x, mask: x.tanh() + 9 * (mask == where)[..., None]

    model = nn.Identity()
    model.forward = lambda x, mask: x.tanh()
    assert check(model, *data[0], backend=damaged(False), **options).status == "pass"
    assert check(model, *data[0], backend=damaged(True), **options).status == "fail_accuracy"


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
    ):
        with pytest.raises(UsageError, match=words):
            requirement.parse(text)


def test_without_a_requirement_each_example_gets_the_exact_rule(check):
    data = [*batches(16), (torch.full((8, 16), 77.0) + randn(8, 16),)]
    outcome = check(torch.sin, randn(8, 16), backend=lambda x: x.sin() + ((x > 70).all() & (x < 90).all()), data=data)
    assert "the data, input 3" in outcome.detail and outcome.accuracy.quality.examples == 24


def test_texts_get_the_models_own_tokenizer_and_long_ones_are_counted(tmp_path):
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
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path)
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
    assert_parity(target, onnx=path, data=tmp_path / "a.txt", require="cosine>=0.9999")
    with pytest.raises(AssertionError, match="misses snr>=100"):
        assert_parity(target, onnx=path, data=iter(batches(32)), require="snr>=100")
