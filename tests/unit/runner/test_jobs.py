import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from torchparity.common.errors import UsageError
from torchparity.results.record import Case
from torchparity.runner import jobs

quick = settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def case(model="m", **axes):
    return Case(experiment="bench", suite="s", model=model, backend="b", **axes)


@quick
@given(costs=st.lists(st.floats(0, 100), max_size=40), total=st.integers(1, 9), order=st.randoms(use_true_random=False))
def test_shards_are_disjoint_complete_balanced_and_blind_to_order(costs, total, order):
    planned = [jobs.Job((case(str(number)),), cost) for number, cost in enumerate(costs)]
    shuffled = order.sample(planned, len(planned))
    shards = [jobs.select(planned, (index, total)) for index in range(1, total + 1)]
    assert sorted(id(job) for shard in shards for job in shard) == sorted(map(id, planned))
    assert set(map(id, jobs.select(shuffled, (1, total)))) == set(map(id, shards[0]))
    loads = [sum(job.cost for job in shard) for shard in shards]
    assert max(loads) - min(loads) <= max(costs, default=0) + 1e-6


@pytest.mark.parametrize("text", ["0/2", "3/2", "1", "a/b", "1/99999"])
def test_a_bad_shard_is_refused(text):
    with pytest.raises(UsageError, match="I/N"):
        jobs.parse_shard(text)
