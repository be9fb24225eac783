import weakref
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
from torch import nn, randn

from torchparity import Axis, Target, Tolerance, assert_parity
from torchparity.models.recording import call, sample


class Step(nn.Module):
    def forward(self, x, cache=None, scale=1.0):
        return (x if cache is None else x + cache.sum(0)).tanh() * scale


class Cache:
    def __init__(self):
        self.rows, self._lengths = torch.zeros(2, 4), []


def record(run, **fields):
    model = Step()
    return Target.from_calls(model, lambda: run(model), **fields)


def kept(target):
    return [(target.args, target.kwargs), *target.more_inputs]


def test_later_changes_by_the_module_or_its_caller_do_not_reach_the_target():
    class Greedy(nn.Module):
        def forward(self, features, cache):
            cache.rows = torch.cat([cache.rows, features["x"].mul_(2)])
            cache._lengths.append(len(cache.rows))
            features["out"] = cache.rows.sum(0)
            return features

    model, cache, x = Greedy(), Cache(), torch.empty(1, 4)

    def run():
        for value in range(3):
            model({"x": x.fill_(value)}, cache).clear()
        cache.rows.zero_()

    target = Target.from_calls(model, run)
    seen = [(float(f["x"].mean()), list(f), len(c.rows), float(c.rows.sum()), c._lengths) for (f, c), _ in kept(target)]
    assert sorted(seen) == [(0, ["x"], 2, 0, []), (1, ["x"], 3, 0, [3]), (2, ["x"], 4, 8, [3, 4])]


def test_slices_of_a_large_tensor_are_copied_out_of_it():
    data = randn(1000, 2, 4)
    target = record(lambda model: model(data[0], data[1]))
    assert all(tensor.untyped_storage().nbytes() == 32 for tensor in target.args)


def test_of_a_thousand_calls_few_are_held_and_the_rare_ones_are_among_them(monkeypatch):
    alive, most, make = weakref.WeakValueDictionary(), [], call.Call.of
    monkeypatch.setattr(call.Call, "of", lambda number, *rest: alive.setdefault(number, make(number, *rest)))
    rare = {300: randn(1, 4), 500: randn(9, 4), 700: randn(6, 4), 900: randn(4, 4) * 1000}

    def run(model):
        for number in range(1000):
            model(rare.get(number, randn(4, 4)))
            most.append(len(alive))

    target = record(run)
    tensors = [args[0] for args, _ in kept(target)]
    assert len(tensors) == sample.MOST_CALLS and max(most) < 3 * sample.MOST_CALLS
    assert all(any(torch.equal(x, each) for each in tensors) for x in rare.values())
    assert len(target.args[0]) == 4 and target.args[0].abs().max() < 10
    assert target.dynamic_axes == [Axis("batch", {"x": 0}, min=1, max=9)]


def test_repeated_calls_are_kept_once_and_recording_draws_no_random_number():
    calls = [torch.eye(4)] * 50 + [torch.eye(4).flip(0)] + [torch.eye(4)] * 50
    state = torch.get_rng_state()
    assert len(kept(record(lambda model: list(map(model, calls))))) == 2
    assert torch.equal(state, torch.get_rng_state())


def decode(model):
    model(randn(5, 4))
    for length in range(2, 5):
        model(randn(1, 4), randn(length, 4))


def test_a_first_step_without_a_cache_is_listed_as_not_checked(check):
    target = record(decode, probes=False)
    outcome = check(target)
    assert outcome.status == "pass" and outcome.accuracy.notes[0].startswith("recorded 4 calls, and used 3")
    (line,) = outcome.accuracy.unchecked
    assert line.startswith("call 1 was not checked, since cache is None (in the example: a 2-d tensor of float32)")
    assert check(target, strict=True).status == "inconclusive"


def test_keep_chooses_the_other_calls():
    target = record(decode, keep=lambda call: call["cache"] is None, tolerance=Tolerance(0.1, "why"))
    assert target.args[0].shape == (5, 4) and not target.more_inputs and target.tolerance.relative == 0.1
    assert "keep rejected 3 calls" in str(target) and "not checked" not in str(target)


def test_the_most_frequent_structure_is_used_although_it_comes_after_many_others():
    def run(model):
        for number in range(30):
            model(randn(2, 4), torch.zeros([1] * (number + 1)))
        for _ in range(3):
            model(randn(2, 4))

    target = record(run)
    assert len(target.args) == 1 and len(target.more_inputs) == 2
    assert "not checked either: 26 calls of 26 further structure(s)" in str(target)


def test_calls_that_pass_the_same_arguments_in_other_ways_are_alike(check):
    target = record(lambda m: (m(randn(2, 4)), m(x=randn(2, 4), cache=None), m(randn(2, 4), None, 1.0)), probes=False)
    outcome = check(target, backend="torchscript-onnx")
    assert outcome.status == "pass" and len(outcome.accuracy.inputs) == 3 and not outcome.accuracy.unchecked


def test_an_export_that_freezes_a_number_which_varied_fails_and_names_it(check):
    target = record(lambda model: [model(randn(2, 4), scale=scale) for scale in (1, 2.5, 4)], probes=False)
    assert "scale from 1 to 4" in str(target)
    assert check(target).status == "pass"
    outcome = check(target, backend="torchscript-onnx")
    assert outcome.status == "fail_accuracy"
    assert "scale is 1 here and 2.5 in the example" in outcome.detail and "Pass it as a tensor" in outcome.detail


def test_a_call_that_raised_is_left_out():
    def run(model):
        with suppress(RuntimeError):
            model(randn(2, 4), randn(2, 3))
        model(randn(2, 4), randn(2, 4))

    target = record(run)
    assert not target.more_inputs and "left out 1 call in which the module raised" in str(target)


def test_autocast_is_pointed_out():
    assert "amp_bf16" in str(record(torch.autocast("cpu", torch.bfloat16)(lambda model: model(randn(2, 4)))))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: record(lambda model: None), "never called Step"),
        (lambda: record(lambda model: (model(randn(4)) for _ in "ab")), "generator, which has not run yet"),
        (lambda: record(decode, keep=lambda call: False), "keep rejected each call"),
        (lambda: record(decode, keep=lambda call: call["past"]), "call 1 of Step could not be recorded: KeyError"),
        (lambda: Target.from_calls(Step(), randn(4)), "run takes a function"),
        (lambda: Target.from_calls(SimpleNamespace(unet=Step()), print), r"give one of its modules: \.unet"),
    ],
)
def test_a_mistake_is_named(make, words):
    with pytest.raises(ValueError, match=words):
        make()


@pytest.mark.nightly
def test_the_steps_of_generate_are_checked_with_their_cache():
    import decoders

    model, prompt = decoders.mistral(), torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]])
    options = {"attention_mask": (prompt > 0).long(), "min_new_tokens": 4, "max_new_tokens": 4, "pad_token_id": 0}
    model.config.sliding_window = None
    target = Target.from_calls(model, lambda: model.generate(prompt, **options))
    with pytest.warns(UserWarning, match="call 1 was not checked"):
        measured = assert_parity(target, backend="torchscript-onnx")["torchscript-onnx"]
    assert [sorted(sizes) for sizes in measured.dynamic_axes.values()] == [[4, 5, 6]]
    first = Target.from_calls(
        model, lambda: model.generate(prompt, **options), keep=lambda call: call["input_ids"].shape[1] > 1
    )
    assert torch.equal(first.kwargs["input_ids"], prompt) and assert_parity(first, backend="torchscript-onnx")
