"""Trying an operator on the CPU first must leave no trace. What it prevents is in tests/gpu."""

import re

import pytest
import torch

from torchparity.calls import device_asserts
from torchparity.calls.flow import name_of

GPU = torch.device("cuda")


def test_every_listed_operator_exists():
    assert [
        name for name in device_asserts.ASSERTING if not any(hasattr(torch.ops.aten, name + end) for end in ("", "_"))
    ] == []


def test_writes_and_draws_happen_once():
    def run():
        torch.manual_seed(0)
        total = torch.zeros(3).index_add_(0, torch.tensor([0, 0, 2]), torch.rand(3))
        total[torch.tensor([1])] += torch.bernoulli(torch.rand(64)).sum()
        return total, torch.rand(9).multinomial(4, generator=torch.Generator().manual_seed(1))

    with device_asserts.as_errors(GPU):
        guarded = run()
    torch.testing.assert_close(guarded, run(), rtol=0, atol=0)


@pytest.mark.nightly
def test_no_sample_of_a_listed_operator_is_refused_or_changed():
    from torch.testing._internal.common_methods_invocations import op_db

    from torchparity.models import dispatch

    def answer(entry, sample):
        torch.manual_seed(0)
        return entry(sample.input.clone(), *sample.args, **sample.kwargs)

    words = "embedding|index|gather|take|^put|scatter|loss|entropy|unpool|repeat_|nomial|noulli|segment|getitem"
    reached = set()
    for entry in (each for each in op_db if re.search(words, each.name) and not re.search("linear|unravel", each.name)):
        for sample in entry.sample_inputs("cpu", torch.float32):
            with dispatch.recording() as operators:
                plain = answer(entry, sample)
            with device_asserts.as_errors(GPU):
                torch.testing.assert_close(answer(entry, sample), plain, equal_nan=True, msg=entry.name)
            reached |= set(map(name_of, operators))
    assert device_asserts.ASSERTING - reached <= {"_embedding_bag", "_index_put_impl", "_assert_async", "poisson"}
