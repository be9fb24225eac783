import copy
import zipfile
from types import SimpleNamespace

import pytest
import torch
from torch import nn, randn
from torch.export import Dim

from torchparity import Axis, Target
from torchparity.backends import registry
from torchparity.backends.torch import pt2_sizes
from torchparity.check import pipeline
from torchparity.common.errors import UsageError
from torchparity.models.built import Built
from torchparity.models.case_options import CaseOptions
from torchparity.workflows.check import worker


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


class Pair(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y):
        return self.function(x, y)


def saved(folder, model, args, shapes):
    torch.export.save(torch.export.export(model, args, dynamic_shapes=shapes), folder / "m.pt2")
    return registry.create("pt2-file", file=str(folder / "m.pt2"))


@pytest.mark.parametrize("other", [lambda n: n + 1, lambda n: 2 * n, lambda n: 2 * n + 1])
def test_sizes_that_a_formula_ties_change_together(check, tmp_path, other):
    n, args = Dim("n", min=3, max=12), (randn(other(5)), randn(5))
    model = Pair(lambda x, y: x.sum() + y)
    backend = saved(tmp_path, model, args, ({0: other(n)}, {0: n}))
    outcome = check(model, *args, backend=backend, strict=True)
    assert outcome.status == "pass", outcome.detail
    assert sorted(outcome.accuracy.dynamic_axes["y.shape[0]"]) == list(range(3, 13))
    assert check(Pair(lambda x, y: x[:11].sum() + y), *args, backend=backend).status == "fail_accuracy"


def test_a_square_of_multiples_stays_a_square(check, tmp_path):
    side, x = 4 * Dim("tiles", max=4), randn(8, 8)
    outcome = check(nn.Tanh(), x, backend=saved(tmp_path, nn.Tanh(), (x,), ({0: side, 1: side},)), strict=True)
    assert outcome.status == "pass" and outcome.accuracy.dynamic_axes == {"input.shape[0]": [8, 12, 4, 16]}


def test_sizes_that_are_equal_by_chance_change_apart(check, tmp_path):
    args = (randn(5, 3), randn(5, 3))
    backend = saved(tmp_path, Pair(lambda x, y: x @ y.T / x.shape[0]), args, ({0: Dim("a")}, {0: Dim("b")}))
    assert check(Pair(lambda x, y: x @ y.T / y.shape[0]), *args, backend=backend).status == "fail_accuracy"


def test_an_error_that_is_no_guard_fails(check, tmp_path):
    def with_positions(table):
        return Pair(lambda x, y: x + y + nn.functional.embedding(torch.arange(x.shape[0]), table))

    table, args = randn(16, 3), (randn(5, 3), randn(3))
    backend = saved(tmp_path, with_positions(table[:8].clone()), args, ({0: Dim("time", max=16)}, None))
    outcome = check(with_positions(table), *args, backend=backend)
    assert outcome.status == "fail_to_run" and "index out of range" in outcome.detail


def test_a_dynamic_batch_keeps_to_the_range_of_the_file_and_an_axis_does_not(check, tmp_path):
    model, x = nn.Linear(4, 2), randn(5, 4)
    backend = saved(tmp_path, model, (x,), ({0: Dim("rows", min=4, max=8)},))
    outcome = check(model, x, backend=backend, shapes="dynamic_batch", strict=True)
    assert outcome.status == "pass" and sorted(outcome.accuracy.dynamic_axes["batch"]) == [4, 5, 6, 7, 8]
    target = Target(model, (x,), dynamic_axes=[Axis("batch", {0: 0}, min=4, max=9)])
    assert check(target, backend=backend, shapes="dynamic_batch").status == "fail_to_run"
    library = pipeline.load(Built(target, weights="pretrained"), backend, CaseOptions(shapes="dynamic"))
    assert [bound.axis.max for bound in library.axes] == [8]


@pytest.mark.parametrize(
    ("dims", "sizes"),
    [
        (None, (4, 16)),
        ({0: Dim("rows"), 1: Dim("time")}, (1, None)),
        ({0: Dim("rows", min=3), 1: Dim("time", max=24)}, (3, 24)),
    ],
)
def test_the_example_of_a_library_fits_the_file(tmp_path, dims, sizes):
    class Tokens(nn.Module):
        def forward(self, input_ids):
            return input_ids + 1

    backend = saved(tmp_path, Tokens(), (torch.ones(4, 16, dtype=torch.long),), (dims,))
    options = worker._at_fixed_sizes(CaseOptions(batch_size=1), SimpleNamespace(batch_size=None), backend)
    assert (options.batch_size, options.seq_len) == sizes


def test_the_formulas_of_a_package_are_read_from_its_source(tmp_path):
    source = """
        ss << "input_handles[0]: unmatched dim value at 0, " << "expected: 3, " << "but got: ";
        ss << "input_handles[0]: dim value is too small at 1, " << "expected it to be >= 7, " << "but got: ";
        ss << "input_handles[0]: dim value is too large at 1, " << "expected to be <= 63, " << "but got: ";
        auto arg1_1 = std::move(inputs[0]);
        assert_size_stride(arg1_1, {3L, (-1L) + 4L*s6}, {(-1L) + 4L*s6, 1L}, "input");
    """
    with zipfile.ZipFile(tmp_path / "m.pt2", "w") as archive:
        archive.writestr("m/data/aotinductor/model/c.wrapper.cpp", source)
    ((fixed, free),) = pt2_sizes.of_package(tmp_path / "m.pt2")
    assert (fixed, free.factors, free.min, free.max) == (3, {"s6": 4}, 7, 63)


def test_a_kept_export_can_be_checked_again(check, tmp_path):
    model, args = TwoHeads(), (randn(3, 4), randn(3, 4))
    check(model, *args, backend="export")
    (kept,) = (tmp_path / "export").iterdir()
    assert check(model, *args, backend=registry.create("pt2-file", file=str(kept))).status == "pass"


def test_a_file_of_another_kind_is_refused(tmp_path):
    (tmp_path / "m.pt2").write_text("weights")
    with pytest.raises(UsageError, match=r"is not a file of torch\.export\.save"):
        registry.create("pt2-file", file=str(tmp_path / "m.pt2")).validate_for("cpu")


def test_a_program_in_another_dtype_names_the_flag_for_it(check, tmp_path):
    model, x, path = torch.nn.Linear(4, 2), torch.randn(3, 4), tmp_path / "half.pt2"
    torch.export.save(torch.export.export(copy.deepcopy(model).bfloat16(), (x.bfloat16(),)), path)
    backend = registry.create("pt2-file", file=str(path))
    assert "check it with --dtype bfloat16" in check(model, x, backend=backend).detail
    assert check(model, x, backend=backend, dtype="bfloat16").status == "pass"
