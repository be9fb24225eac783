import pytest

from torchparity.workflows.fuzz import causes


def finding(name, aten="", **more):
    return causes.from_name(name).model_copy(update={"aten_operators": aten.split(), **more})


def test_spellings_of_one_combination_are_one_cause():
    found = [
        finding("transpose-sum", "transpose sum", number=1),
        finding("t-sum", "t sum", number=2),
        finding("einsum-sum", "transpose bmm sum", number=3),
        finding("clone-transpose-sum", number=4),
    ]
    assert {name: each.count for name, each in causes.distinct(found).items()} == {"t-sum": 4}


def test_other_operators_or_symptoms_are_other_causes():
    names = ["transpose-sum", "transpose-sum-crash", "transpose-sum-gradient", "transpose-relu", "sum", "mean"]
    assert sorted(causes.distinct(map(finding, names))) == sorted(names)


def test_a_known_cause_keeps_its_name():
    found = [finding("t-sum"), finding("cat-relu")]
    assert sorted(causes.distinct(found, known=["transpose-sum", "gone"])) == ["cat-relu", "transpose-sum"]


def test_a_dtype_of_the_same_group_does_not_make_another_cause():
    names = ["amin-uint8", "amin-int8-strided", "amin-nonfinite"]
    assert sorted(causes.distinct(map(finding, names))) == ["amin-int8-strided", "amin-nonfinite"]


def test_the_largest_and_least_value_and_their_places_are_one_cause():
    names = ["amin-int8", "aminmax-uint8", "flat_argmax-uint8", "any-uint8"]
    assert {name: each.count for name, each in causes.distinct(map(finding, names)).items()} == {
        "amin-int8": 3,
        "any-uint8": 1,
    }


@pytest.mark.parametrize(
    ("known", "new"),
    [
        ("flat_argmax-uint8", "amin"),
        ("sum-int8", "sum"),
        ("sum-float16", "sum-int8"),
        ("sum-strided", "sum"),
        ("max", "min"),
    ],
)
def test_a_known_finding_does_not_cover_a_fault_with_other_needs(known, new):
    assert list(causes.distinct([finding(new)], known=[known])) == [new]


def test_a_fault_of_a_rewrite_or_of_memory_is_one_cause_whatever_its_operators():
    found = [
        finding("mm-add_scaled", patterns=["addmm"]),
        finding("matmul-sub-float16", patterns=["addmm"]),
        finding("cat-split-alias", patterns=["cat_splitwithsizes"]),
        finding("neutral_number-alias", is_in_graph=True),
        finding("put_rows-clone-alias"),
        finding("relu-div-dynamic-alias", is_in_graph=True),
        finding("sqrt-neg-gradient-partial_loss"),
        finding("std-mul-gradient-partial_loss"),
    ]
    names = ["alias", "partial_loss", "rewrite_addmm", "rewrite_cat_splitwithsizes-alias", "write-alias"]
    assert sorted(causes.distinct(found)) == sorted(causes.distinct(found, known=names)) == names
