"""What a requirement cannot see is checked all the same, and a sound lossy model still passes."""

import numpy as np
import pytest
import torch
from torch import randn

from torchparity import Axis, Target


def lossy(output):
    """About as a file with 8 bits is."""
    if isinstance(output, dict):
        return {name: lossy(value) for name, value in output.items()}
    if not (isinstance(output, torch.Tensor) and output.is_floating_point()):
        return output
    noise = randn(output.shape, generator=torch.Generator().manual_seed(1))
    return output * (1 + 0.003 * noise)


def score(x):
    return (3 * x[:, :1]).sigmoid()


def detector(x):
    return torch.cat([300 + 100 * x[:, :12].view(-1, 3, 4), x[:, 12:15, None].sigmoid()], 2)


def classifier(x):
    return {"logits": 4 * x[:, :5], "boxes": x[:, 5:9], "count": 4, "extra": None, "total": float(x.square().sum())}


def with_label(x):
    return {"features": x, "label": x.argmax(1)}


def masked(x):
    return x.masked_fill(x.roll(1, 1) > 1, -1e9)


def forecast(x):
    return 50 + 5 * x


def tokens(x):
    return (x[..., None] + 2 * x[:, None]).tanh() * 2


def with_rare_class(x):
    return x[:, :3].argmax(1).where(x[:, 3] < 1.6, 3)


def changed(name, change):
    return lambda out, x: out | {name: change(out[name])}


def rarely(change):
    return lambda y, x: torch.where(x[:, :1] == x[:, 0].max().clamp(min=2.5), change(y), y)


FAULTS = {
    "1 - p": (score, lambda y, x: 1 - y, "cosine>=0.999", "misses cosine"),
    "a score times 50": (lambda x: x[:, 0], lambda y, x: 50 * y, "cosine>=0.999", "misses cosine"),
    "ranks hide a scale": (score, lambda y, x: 50 * y, "rank_correlation>=0.9", "times as large"),
    "a vector times 1.1": (torch.tanh, lambda y, x: 1.1 * y, "cosine>=0.98", "1.1 times as large"),
    "each vector rescaled": (torch.tanh, lambda y, x: y * (1 + x[:, :1].tanh() / 3), "cosine>=0.999", "lengths"),
    "no scores": (detector, lambda y, x: y * (torch.arange(5) < 4), "snr>=40", "column 4 of out is all zeros"),
    "negated scores": (detector, lambda y, x: y.where(y > 1, -y), "cosine>=0.999", "column 4 of out is off"),
    "channels first": (lambda x: detector(x).mT, lambda y, x: y.where(y > 1, 0), "snr>=40", "index 4 in dimension 1"),
    "a constant answer": (lambda x: 20 + x, lambda y, x: 20 + 0 * y, "cosine>=0.99", "another example's answer"),
    "rows mixed up": (lambda x: 20 + x, lambda y, x: y.flip(0), "snr>=20", "another example's answer"),
    "negated neighbours": (torch.tanh, lambda y, x: -y, "recall@5>=0.9", "another example's answer"),
    "beside masked scores": (masked, lambda y, x: y.where(y < -1e8, -y), "cosine>=0.99", "misses cosine"),
    "another output": (classifier, changed("boxes", torch.neg), "kl<=0.1", "no requirement applies to out.boxes"),
    "a Python float": (classifier, changed("total", lambda y: 2 * y), "agreement>=0.9", "out.total"),
    "a Python integer": (classifier, changed("count", lambda y: 5), "kl<=0.1", "out.count holds integers"),
    "None": (classifier, changed("extra", lambda y: 1), "cosine>=0.99", "out.extra is int, but NoneType"),
    "integers": (with_label, changed("label", lambda y: y * 0), "cosine>=0.99", "out.label holds integers"),
    "one garbage example": (torch.tanh, rarely(torch.neg), "cosine>=0.9", "far outside the spread"),
    "a third are garbage": (torch.tanh, lambda y, x: y.where(x[:, :1] < 0.4, y.flip(1)), "snr>=25", "far outside"),
    "huge values": (lambda x: 1e25 * x, lambda y, x: -y, "cosine>=0.9", "misses cosine"),
    "tiny values": (lambda x: 1e-25 * x, lambda y, x: -y, "snr>=20", "misses snr"),
    "one constant column": (forecast, lambda y, x: y.where(torch.arange(16) != 3, 50), "cosine>=0.999", "column 3"),
    "two columns swapped": (forecast, lambda y, x: y[:, [1, 0, *range(2, 16)]], "snr>=20", "of the whole output hide"),
    "shifted boxes": (detector, lambda y, x: y + 25 * (torch.arange(5) == 0), "cosine>=0.999", "column 0 of out"),
    "a lost class": (with_rare_class, lambda y, x: y % 3, "agreement>=0.85", "out is never 3"),
    "a wrong flag": (lambda x: x > 0, lambda y, x: y ^ (torch.arange(16) == 5), "agreement>=0.9", "column 5 of out"),
    "the worst example": (torch.tanh, rarely(torch.neg), "worst(cosine)>=0.9", "worst(cosine) of out is -1"),
    "a percentile": (torch.tanh, lambda y, x: y + (x[:, :1] > 1) * 0.1, "p5(snr)>=30", "misses p5(snr)>=30"),
}


@pytest.fixture
def outcome(check):
    data = [(randn(32, 16),) for _ in range(8)]

    def run(model, fault, *asked, **options):
        def backend(x):
            return fault(lossy(model(x)), x)

        return check(model, *data[0], backend=backend, data=data, require=asked, **options)

    return run


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_fails_and_its_sound_twin_passes(outcome, name):
    model, fault, asked, words = FAULTS[name]
    wrong, sound = outcome(model, fault, asked), outcome(model, lambda y, x: y, asked)
    assert wrong.status == "fail_accuracy" and words in wrong.detail, wrong.detail
    assert sound.status == "pass", sound.detail


@pytest.mark.parametrize(
    ("model", "fault", "asked", "words"),
    [
        (forecast, lambda y, x: y + 2, "cosine>=0.999", "shifted, clipped or bent"),
        (score, lambda y, x: y**2, "rank_correlation>=0.9", "shifted, clipped or bent"),
        (lambda x: 4 * x, lambda y, x: y.relu(), "agreement>=0.9", "shifted, clipped or bent"),
        (torch.tanh, rarely(lambda y: y / 100), "worst(cosine)>=0.99", "0.01 times as large"),
        (forecast, lambda y, x: y + 2 * (-1) ** torch.arange(16), "cosine>=0.999", "shifted, clipped or bent"),
        (tokens, lambda y, x: y.where(x[..., None] < 2.4, 0), "worst(cosine)>=0.7", "mean over the positions hides"),
    ],
    ids=[
        "a lost bias",
        "squared scores",
        "an extra activation",
        "one example rescaled",
        "a bias for each column",
        "a few tokens",
    ],
)
def test_an_error_that_the_metric_cannot_see_is_in_doubt(outcome, model, fault, asked, words):
    wrong, sound = outcome(model, fault, asked), outcome(model, lambda y, x: y, asked)
    assert wrong.status == "inconclusive" and words in wrong.detail and "snr" in wrong.cause.advice, wrong.detail
    assert sound.status == "pass", sound.detail


def test_a_shift_passes_where_it_changes_no_class_or_is_within_a_limit_that_sees_it(outcome):
    assert outcome(lambda x: 4 * x, lambda y, x: y + 1, "agreement>=0.9").status == "pass"
    assert outcome(forecast, lambda y, x: y + 1.3, "snr>=30").status == "pass"


def test_a_few_flags_that_flip_are_no_outlier_but_a_row_of_them_is(outcome):
    def flags(x):
        return x > 1.5

    assert outcome(flags, lambda y, x: flags(x + 0.01 * x.flip(1)), "agreement>=0.98").status == "pass"
    found = outcome(flags, rarely(torch.logical_not), "agreement>=0.9")
    assert found.status == "fail_accuracy" and "far outside the spread" in found.detail


def test_the_labels_of_the_last_rows_of_a_large_batch_count(check):
    def backend(x):
        return x.argmax(1).where(torch.arange(len(x)) < 64, 0)

    data = [(randn(32, 16),) for _ in range(4)]
    target = Target(torch.nn.Identity(), data[0], dynamic_axes=[Axis("batch", {0: 0}, max=100)])
    target.module.forward = lambda x: x.argmax(1)
    found = check(target, backend=backend, data=data, require=("agreement>=0.9",))
    assert found.status == "fail_accuracy" and "on input 'batch 100'" in found.detail


@pytest.mark.parametrize(
    "postprocess",
    [
        lambda y: np.array(list("abcd"))[y.argmax(1).numpy()],
        lambda y: list(y.numpy().argmax(1)),
        lambda y: [{"label": f"class {row.argmax()}"} for row in y],
    ],
    ids=["an array of texts", "a list of NumPy's numbers", "a dict for each example"],
)
def test_what_a_postprocess_returns_is_judged_for_each_example(check, postprocess):
    data = [(randn(32, 4),) for _ in range(2)]
    target, options = Target(torch.nn.Tanh(), data[0], postprocess=postprocess), {"require": ("agreement>=0.9",)}
    wrong = check(target, backend=torch.neg, data=data, **options)
    assert wrong.status == "fail_accuracy" and "on 64 examples, which misses agreement" in wrong.detail
    assert check(target, backend=torch.tanh, data=data, **options).status == "pass"


def test_a_postprocess_may_not_return_what_cannot_be_compared(check):
    target = Target(torch.nn.Tanh(), (randn(8, 4),), postprocess=lambda y: (y, {int(y.argmax())}))
    found = check(target, data=[target.args], require=("cosine>=0.9",))
    assert found.status == "model_fail_to_load" and "returned a set as out[1]" in found.detail


def test_a_doubtful_output_needs_a_requirement_or_is_left_out(outcome):
    fault = changed("boxes", lambda y: y + 0.2 * y.flip(0))
    doubtful = outcome(classifier, fault, "kl<=0.1")
    assert doubtful.status == "inconclusive" and "--output" in doubtful.cause.advice
    assert outcome(classifier, fault, "kl<=0.1", "snr>=10").status == "pass"
    assert outcome(classifier, fault, "kl<=0.1", outputs=("logits",)).status == "pass"


def test_a_small_column_that_is_off_by_no_more_than_the_others_is_in_doubt(outcome):
    found = outcome(detector, lambda y, x: y.where(y > 1, 0.5), "cosine>=0.999")
    assert found.status == "inconclusive" and "column 4 of out is off by 0.2" in found.detail


def test_a_requirement_that_sees_nothing_passes_only_what_is_close_anyway(outcome):
    def flat(x):
        return x / 100

    assert "could not have failed" in outcome(flat, lambda y, x: y, "kl<=0.01").accuracy.notes[-1]
    found = outcome(flat, lambda y, x: y + y.flip(0) / 4, "kl<=0.01")
    assert found.status == "inconclusive" and "could not have failed" in found.detail and "snr" in found.cause.advice


def test_exact_examples_do_not_make_up_for_bad_ones(outcome):
    found = outcome(torch.tanh, lambda y, x: x.tanh() + 0.1 * (x[:, :1] > 0) * x.flip(1), "snr>=50")
    assert found.status == "inconclusive" and "many are far from snr>=50" in found.detail


@pytest.mark.parametrize(("noise", "status"), [(0.06, "pass"), (0.2, "fail_accuracy")])
def test_another_size_is_held_against_the_data(check, noise, status):
    def backend(x):
        return x.tanh() + (noise if len(x) == 40 else 0.06) * randn(x.shape)

    data = [(randn(16, 64),) for _ in range(4)]
    target = Target(torch.nn.Tanh(), data[0], dynamic_axes=[Axis("batch", {0: 0}, max=40)])
    found = check(target, backend=backend, data=data, require=("cosine>=0.99",))
    assert found.status == status and (status == "pass" or "on input 'batch 40'" in found.detail)


def test_a_stated_limit_for_the_worst_example_takes_the_place_of_the_default(outcome):
    fault = rarely(lambda y: y + 0.4)
    assert "worst(cosine)>=X" in outcome(torch.tanh, fault, "cosine>=0.9").cause.advice
    assert outcome(torch.tanh, fault, "cosine>=0.9", "worst(cosine)>=0.7").status == "pass"


@pytest.mark.parametrize(
    ("model", "fault", "asked"),
    [
        (lambda x: (3 * x).softmax(1) ** 2, lambda y, x: (y * 255).round() / 255, "snr>=25"),
        (
            lambda x: (x - 2.5).relu() + x[:, :1].abs() * (torch.arange(16) < 4),
            lambda y, x: y.round(decimals=2),
            "snr>=25",
        ),
        (torch.tanh, lambda y, x: y + 0.25 * randn(y.shape), "cosine>=0.85"),
        (lambda x: x[:, :2], lambda y, x: y + 0.05 * randn(y.shape), "agreement>=0.9"),
    ],
    ids=["probabilities in 8 bits", "sparse features", "4 bits", "two classes"],
)
def test_coarse_rounding_is_no_fault(outcome, model, fault, asked):
    found = outcome(model, fault, asked)
    assert found.status == "pass", found.detail


def test_an_outlier_that_a_percentile_allows_does_not_excuse_a_wrong_size(check):
    data = [(randn(32, 16),) for _ in range(8)]
    target = Target(torch.nn.Tanh(), data[0], dynamic_axes=[Axis("batch", {0: 0}, max=40)])

    def found(wrong_size):
        def backend(x):
            y = lossy(x.tanh()) * (-1 if len(x) == wrong_size else 1)
            return y.where(x[:, :1] != data[0][0][0, 0], -y)

        return check(target, backend=backend, data=data, require=("p5(cosine)>=0.99",))

    assert found(None).detail == ""
    assert found(40).status == "fail_accuracy" and "on input 'batch 40'" in found(40).detail


def test_state_that_acts_only_after_many_calls_is_checked(check):
    class Counts(torch.nn.Linear):
        def forward(self, x):
            self.calls += 1
            return super().forward(x) * torch.where(self.calls > 6, -1.0, 1.0)

    model, data = Counts(8, 8), [(randn(4, 8),) for _ in range(12)]
    model.calls = torch.nn.Buffer(torch.zeros(()))
    found = check(model, *data[0], backend="torchscript-onnx", data=data, require=("cosine>=0.99",))
    assert found.status == "fail_accuracy" and "batches of the data in a row" in found.detail


@pytest.mark.parametrize(("chosen", "status"), [("logits", "pass"), ("boxes", "inconclusive")])
def test_a_chosen_output_must_reach_the_metrics_through_the_postprocess(check, chosen, status):
    module, data = torch.nn.Identity(), [(randn(32, 16),) for _ in range(4)]
    module.forward = classifier
    target = Target(module, data[0], postprocess=lambda out: out["logits"].tanh())
    found = check(target, backend=lambda x: lossy(classifier(x)), data=data, require=("snr>=30",), outputs=(chosen,))
    assert found.status == status and found.detail in ("", "the postprocess does not read out.boxes")
