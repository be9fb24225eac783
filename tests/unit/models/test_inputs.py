import pytest
from torch import nn, randn

from torchparity import Target
from torchparity.models.inputs import Inputs


class Masked(nn.Module):
    def forward(self, x, mask=None):
        return x.tanh() if mask is None else x.tanh() * mask


class Pair(nn.Module):
    def forward(self, rows, named):
        return rows[0] * named["scale"]


def test_a_further_input_may_be_a_whole_call(check):
    more = [((randn(2, 4),), {"mask": randn(4)}), ((), {"mask": randn(4), "x": randn(2, 4)})]
    target = Target(Masked(), (randn(2, 4), randn(4)), more_inputs=more, probes=False)
    outcome = check(target, backend="torchscript-onnx")
    assert outcome.status == "pass" and outcome.accuracy.inputs == ["example", "input 2", "input 3"]


def test_a_model_that_takes_a_list_and_a_dict_gets_both_forms(check):
    def args():
        return [randn(4)], {"scale": randn(4)}

    target = Target(Pair(), args(), more_inputs=[args(), (args(), {})], probes=False)
    assert check(target, backend="torchscript-onnx").status == "pass"


@pytest.mark.parametrize("backend", ["torchscript-onnx", "export"])
def test_another_shape_on_an_export_without_axes_names_dynamic_axes(check, backend):
    outcome = check(Target(Masked(), (randn(2, 4),), more_inputs=[(randn(3, 4),)], probes=False), backend=backend)
    assert outcome.status == "fail_to_run"
    assert "x has the shape [3, 4] here and [2, 4] in the example" in outcome.detail
    assert "Target(dynamic_axes=[Axis('dim0', {'x': 0})])" in outcome.detail


def test_another_structure_on_an_export_names_the_argument(check):
    target = Target(Masked(), (randn(2, 4),), more_inputs=[((randn(2, 4), randn(4)), {})], probes=False)
    assert "Only this input has a tensor as mask" in check(target, backend="torchscript-onnx").detail


def test_a_copy_keeps_of_what_its_overlapping_arguments_are_views():
    whole, other = randn(3, 4), randn(6)
    given = Inputs((whole[0], whole, other[:4], other[2:], *randn(1, 2).expand(2, 2).detach()), {}, tuple("abcdef"))
    row, matrix, left, right, *rows = given.clone().args
    assert row._base is matrix and matrix._base is None and left._base is right._base is not None
    assert matrix.data_ptr() != whole.data_ptr() and rows[0].data_ptr() == rows[1].data_ptr()
    assert all(copy.equal(old) for copy, old in zip(given.clone().args, given.args, strict=True))


class WritesToARow(nn.Module):
    def forward(self, matrix, row):
        wider = matrix.unsqueeze(-3)
        row.neg_()
        return wider


def test_a_compiler_gets_a_tensor_and_its_view_as_the_user_passes_them(check):
    """For tensors that only share their memory, AOTAutograd raises an IndexError here."""
    first, second = randn(2, 2), randn(2, 2)
    target = Target(WritesToARow(), (first, first[0]), more_inputs=[(second, second[0])], probes=False)
    assert check(target, backend="aot_eager").status == "pass"
