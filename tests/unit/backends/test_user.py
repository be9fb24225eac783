import runpy

import torch
from torch import nn, randn


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x, shift):
        return {"scores": self.layer(x) - shift, "doubled": x * 2}


def test_the_example_works(repository, check):
    backend = runpy.run_path(str(repository / "examples/my_backend.py"))["Backend"]()
    assert check(TwoHeads(), randn(3, 4), randn(3, 4), backend=backend, shapes="dynamic_batch").status == "pass"
    assert (
        check(lambda a, b: a // b, torch.tensor([-7, 7]), torch.tensor([2, -2]), backend=backend).status
        == "fail_accuracy"
    )
