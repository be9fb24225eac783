"""The search among releases."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchparity.common.errors import UsageError
from torchparity.workflows.bisect.releases import Tried, search


def run(statuses):
    asked = []

    def attempt(version):
        asked.append(version)
        return Tried(version=version, status=statuses[int(version)], detail="does not install")

    return search([str(number) for number in range(len(statuses))], attempt), asked


@settings(derandomize=True, deadline=None)
@given(st.integers(2, 60), st.data())
def test_the_change_lies_between_the_nearest_releases_that_can_be_tried(count, data):
    first_bad = data.draw(st.integers(1, count - 1))
    statuses = ["pass" if number < first_bad else "fail_accuracy" for number in range(count)]
    broken = data.draw(st.sets(st.integers(0, count - 1))) - {0, count - 1}
    for number in broken:
        statuses[number] = None if number % 2 else "crash"
    change, asked = run(statuses)
    usable = [number for number in range(count) if number not in broken]
    low, high = max(n for n in usable if n < first_bad), min(n for n in usable if n >= first_bad)
    assert (change.last_good.version, change.first_bad.version) == (str(low), str(high))
    assert change.undecided == [str(number) for number in range(low + 1, high)]
    assert asked[:2] == ["0", str(count - 1)]
    assert len(set(asked)) == len(asked) <= 2 + count.bit_length() + len(broken)


@pytest.mark.parametrize(
    ("statuses", "message"),
    [
        (["pass", "crash", "pass"], "pass at both 0 and 2"),
        ([None, "pass"], "--good 0 does not install"),
        (["pass", None], "--bad 1 does not install"),
    ],
)
def test_ends_that_show_no_change_are_refused(statuses, message):
    with pytest.raises(UsageError, match=message):
        run(statuses)
