"""The batch dimension and the padding are found from how the model behaves."""

import pytest
import torch
from torch import nn, randn


def padded_batches(marks_padding):
    masks = (torch.arange(6) < torch.randint(2, 6, (8, 1)) for _ in range(3))
    return [(randn(8, 6, 4), ~mask if marks_padding else mask) for mask in masks]


def attention(x, visible, *, causal=False):
    allowed = visible[:, None] & (torch.ones(6, 6).tril().bool() | (not causal))
    return x + (x @ x.mT).masked_fill(~allowed, -1e9).softmax(-1) @ x


@pytest.mark.parametrize("marks_padding", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_only_the_padding_is_left_out(check, marks_padding, causal):
    data = padded_batches(marks_padding)

    def model(x, flags):
        return attention(x, flags != marks_padding, causal=causal)

    def damaged(value):
        def backend(x, flags):
            return model(x, flags) + 9 * (flags == value)[..., None]

        return check(model, *data[0], backend=backend, data=data, require=("cosine>=0.999",))

    sound = damaged(marks_padding)
    assert sound.status == "pass"
    assert f"positions where arg1 is {marks_padding:d} were left out as padding" in sound.accuracy.notes
    assert "misses cosine" in damaged(not marks_padding).detail


@pytest.mark.parametrize(
    "model",
    [
        lambda x, mask: x.tanh().masked_fill(mask[..., None], 0),
        lambda x, mask: x.cumsum(1) + mask[..., None],
        lambda x, mask: x.masked_fill(mask[..., None], 1).cumsum(1),
    ],
    ids=["each position alone", "a segment", "tokens to predict"],
)
@pytest.mark.parametrize("value", [False, True])
def test_in_doubt_all_positions_count(check, model, value):
    data = padded_batches(True)

    def backend(x, mask):
        return model(x, mask) + 9 * (mask == value)[..., None]

    outcome = check(model, *data[0], backend=backend, data=data, require=("cosine>=0.999",))
    assert "misses cosine" in outcome.detail


@pytest.mark.parametrize("rows", [2, 8])
def test_a_state_has_its_batch_in_another_dimension(check, rows):
    model, data = nn.GRU(4, 6, num_layers=2, batch_first=True), [(randn(rows, 5, 4),) for _ in range(32 // rows)]

    def outcome(sign):
        def backend(x):
            output, state = model(x)
            return output, sign * state

        return check(model, *data[0], backend=backend, data=data, require=("cosine>=0.99",))

    assert outcome(1).status == "pass"
    assert "cosine of out[1] is -1 (-1 to -1) on 32 examples" in outcome(-1).detail
