import pytest
import torch
from torch import nn, randn
from torch.export import Dim

from torchparity import Target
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


class Mean(nn.Module):
    """A long sequence has a window in the model, which an earlier version of it lacks."""

    def __init__(self, window=None):
        super().__init__()
        self.window = window

    def forward(self, scale, batch, *, mask):
        return (batch["x"] * mask[..., None])[:, : self.window].mean(1) * scale


def masked(rows=6, features=4):
    return (2.0, {"x": randn(rows, 5, features)}), {"mask": torch.ones(rows, 5)}


def exported(folder, rows, time, save=torch.export.save, **keys):
    dims = {0: rows, 1: time}
    shapes = {"scale": None, "batch": {"x": dims}, "mask": dims}
    save(torch.export.export(Mean(), *masked(), dynamic_shapes=shapes), folder / "m.pt2")
    return registry.create("pt2-file", file=str(folder / "m.pt2"), **keys)


@pytest.mark.parametrize("save", [torch.export.save, pytest.param(package, marks=pytest.mark.needs("g++"))])
def test_a_file_is_checked_over_the_range_that_it_declares(check, tmp_path, save):
    backend = exported(tmp_path, Dim("rows"), Dim("time", min=3, max=9), save)
    outcome = check(Target(Mean(9), *masked()), backend=backend, strict=True)
    assert outcome.status == "pass", outcome.detail
    rows, time = outcome.accuracy.dynamic_axes.values()
    assert min(rows) == 1 and max(rows) > 16 and (min(time), max(time)) == (3, 9)
    outcome = check(Target(Mean(8), *masked()), backend=backend)
    assert outcome.status == "fail_accuracy" and "The file declares" in outcome.detail
    static = backend.model_copy(update={"static": True})
    assert check(Target(Mean(8), *masked(rows=1)), backend=static).status == "pass"
    assert check(Target(Mean(), *masked(features=3)), backend=static).status == "fail_to_run"


def test_a_size_that_must_be_a_multiple_stays_one(check, tmp_path):
    backend = exported(tmp_path, 3 * Dim("triples", max=4), None)
    outcome = check(Target(Mean(), *masked()), backend=backend, strict=True)
    assert outcome.status == "pass", outcome.detail
    assert list(outcome.accuracy.dynamic_axes.values()) == [[6, 9, 3, 12]]


def test_a_size_that_a_guard_refuses_is_listed_and_is_no_failure(check, tmp_path):
    class Padded(nn.Module):
        def forward(self, x):
            return nn.functional.pad(x, (0, 1)) if x.shape[0] % 2 else x * 2

    program = torch.export.export(Padded(), (randn(6),), dynamic_shapes=({0: Dim.AUTO},))
    torch.export.save(program, tmp_path / "m.pt2")
    outcome = check(Padded(), randn(6), backend=registry.create("pt2-file", file=str(tmp_path / "m.pt2")))
    assert outcome.status == "pass" and "it refuses another size" in outcome.accuracy.unchecked[0]


def test_a_kept_export_can_be_checked_again(check, tmp_path):
    model, args = TwoHeads(), (randn(3, 4), randn(3, 4))
    check(model, *args, backend="export")
    (kept,) = (tmp_path / "export").iterdir()
    assert check(model, *args, backend=registry.create("pt2-file", file=str(kept))).status == "pass"


def test_a_file_of_another_kind_is_refused(tmp_path):
    (tmp_path / "m.pt2").write_text("weights")
    with pytest.raises(UsageError, match=r"is not a file of torch\.export\.save"):
        registry.create("pt2-file", file=str(tmp_path / "m.pt2")).validate_for("cpu")
