"""Eager's TransformerEncoder returns zeros at padded positions. That matters only where they reach other positions."""

import pytest
import torch
from torch import nn, randn

TRACED = "torchscript-onnx"


class Encoder(nn.Module):
    def __init__(self, then):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
        self.head, self.then = nn.Linear(8, 3), then

    def forward(self, x, padding):
        return self.then(self.head(self.encoder(x, src_key_padding_mask=padding)))


def example(length=5):
    return randn(2, length, 8), torch.zeros(2, length, dtype=torch.bool)


BY_POSITION = {
    "as it is": lambda y: y,
    "time first": lambda y: y.transpose(0, 1),
    "flat": lambda y: y.flatten(0, 1),
    "tags": lambda y: y.argmax(-1),
    "without the first token": lambda y: y[:, 1:],
}


@pytest.mark.parametrize("name", BY_POSITION)
def test_a_difference_at_padded_positions_is_a_note(check, name):
    outcome = check(Encoder(BY_POSITION[name]), *example(), backend=TRACED)
    assert outcome.status == "pass", outcome.detail
    assert any("at padded positions only" in note for note in outcome.accuracy.notes)


@pytest.mark.parametrize("then", [lambda y: y.sum(1), lambda y: y - y.mean(1, keepdim=True)])
@pytest.mark.parametrize("length", [3, 5])  # One is also the number of features.
def test_a_model_that_relies_on_the_zeros_fails(check, then, length):
    outcome = check(Encoder(then), *example(length), backend=TRACED)
    assert outcome.status == "fail_accuracy" and "That value depends on padding" in outcome.detail
    assert "enable_nested_tensor=False" in outcome.cause.advice


def test_the_other_positions_of_a_padded_input_are_still_compared(check):
    model = Encoder(lambda y: y)
    outcome = check(model, *example(), backend=lambda x, padding: model(x, torch.zeros_like(padding)))
    assert outcome.status == "fail_accuracy" and "depends on padding" not in outcome.detail


class FromTokens(Encoder):
    def __init__(self, then):
        super().__init__(then)
        self.table = nn.Embedding(50, 8)

    def forward(self, ids):
        return super().forward(self.table(ids), ids == 1)


def test_a_mask_that_the_model_makes_from_its_tokens_gets_padding(check):
    outcome = check(FromTokens(lambda y: y.sum(1)), torch.randint(2, 50, (2, 6)), backend=TRACED)
    assert outcome.accuracy.failed_input == "ids with its last sample padded with 1"
