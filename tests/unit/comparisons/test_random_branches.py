"""A model that draws only on a branch which its example does not take."""

import pytest
import torch


def noisy_when_bright(spread=1.0, generator=None, dark=2.0):
    def model(x):
        if x.mean() > 3:
            return x * (1 + spread * torch.randn(x.shape, generator=generator))
        return x * (dark if x.mean() < -3 else 2)

    return model


@pytest.mark.parametrize("training", [False, True])
def test_other_draws_are_compared_by_their_distribution(check, training):
    x, own = torch.randn(2, 4), torch.Generator()
    sound = check(noisy_when_bright(), x, backend=noisy_when_bright(generator=own), training=training)
    assert sound.status == "pass" and any("by its distribution" in note for note in sound.accuracy.notes)
    wider = check(noisy_when_bright(), x, backend=noisy_when_bright(2, own), training=training)
    assert wider.status == "fail_accuracy" and "has another distribution" in wider.detail


def test_shared_draws_are_compared_by_element(check):
    outcome = check(noisy_when_bright(), torch.randn(2, 4), backend=noisy_when_bright(1.01))
    assert outcome.status == "fail_accuracy" and "values are off" in outcome.detail


def test_the_other_branches_are_still_compared_by_element(check):
    backend = noisy_when_bright(generator=torch.Generator(), dark=2.01)
    outcome = check(noisy_when_bright(), torch.randn(2, 4), backend=backend)
    assert outcome.status == "fail_accuracy" and "values are off" in outcome.detail
