import pytest
import torch
from torch import nn, randn

from torchparity.backends import registry
from torchparity.common.errors import UsageError


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x, shift):
        return {"scores": self.layer(x) - shift, "doubled": x * 2}


def package(program, path):
    import torch._inductor

    torch._inductor.aoti_compile_and_package(program, package_path=str(path))


@pytest.mark.parametrize("save", [torch.export.save, pytest.param(package, marks=pytest.mark.needs("g++"))])
def test_a_file_passes_for_its_model_and_fails_for_another(check, tmp_path, save):
    model, other, x, shift = TwoHeads(), TwoHeads(), randn(3, 4), randn(3, 4)
    save(torch.export.export(model, (x,), {"shift": shift}), tmp_path / "m.pt2")
    backend = registry.create("pt2-file", file=str(tmp_path / "m.pt2"))
    assert check(model, x, shift, backend=backend).status == "pass"
    assert check(other, x, shift, backend=backend).cause.outputs == ["out.scores"]


def test_a_kept_export_can_be_checked_again(check, tmp_path):
    model, args = TwoHeads(), (randn(3, 4), randn(3, 4))
    check(model, *args, backend="export")
    (kept,) = (tmp_path / "export").iterdir()
    assert check(model, *args, backend=registry.create("pt2-file", file=str(kept))).status == "pass"


def test_a_file_of_another_kind_is_refused(tmp_path):
    (tmp_path / "m.pt2").write_text("weights")
    with pytest.raises(UsageError, match=r"is not a file of torch\.export\.save"):
        registry.create("pt2-file", file=str(tmp_path / "m.pt2")).validate_for("cpu")
