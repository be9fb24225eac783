"""A back end that mixes up the rows of a batch fails, however few and alike the example's rows are."""

import pytest
import torch
from torch import nn

from torchparity import Axis, Target
from torchparity.backends import registry


class LastToken(nn.Embedding):
    def __init__(self, count):
        super().__init__(50, 4)
        self.count = count

    def forward(self, ids):
        return super().forward(ids).cumsum(1)[torch.arange(self.count(ids)), -1].expand(ids.shape[0], -1)


@pytest.mark.parametrize("ids", [torch.tensor([[7, 3, 41, 9]]), torch.ones(1, 4, dtype=torch.long)])
@pytest.mark.parametrize(("count", "status"), [(len, "fail_accuracy"), (lambda ids: ids.shape[0], "pass")])
def test_a_file_that_has_frozen_a_batch_of_one(check, tmp_path, ids, count, status):
    model, path = LastToken(count), tmp_path / "model.onnx"
    torch.onnx.export(model, (ids,), path, dynamo=False, input_names=["ids"], dynamic_axes={"ids": {0: "batch"}})
    outcome = check(model, ids, backend=registry.create("onnx-file", file=str(path)))
    assert outcome.status == status, outcome.detail


@pytest.mark.parametrize("shape", [(2,), (2, 6)])
def test_rows_that_repeat_with_the_examples_period(check, shape):
    model = nn.Embedding(50, 4)
    target = Target(model, (torch.randint(50, shape),), dynamic_axes=[Axis("batch", {0: 0}, max=6)])
    assert check(target, backend=lambda ids: model(ids[torch.arange(len(ids)) % 2])).status == "fail_accuracy"
    assert check(target, backend=lambda ids: model(ids)).status == "pass"
