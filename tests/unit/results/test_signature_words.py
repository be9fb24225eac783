import itertools

from torchparity.results import signature


def test_the_order_of_a_set_of_alternatives_changes_no_signature():
    orders = itertools.permutations(["FLOAT", "DOUBLE", "INT64", "BOOL"])
    found = {signature.of_error("ValueError", f"No dim given, where T={' | '.join(each)}.") for each in orders}
    assert found == {"ValueError No dim given where"}
