import random

from torchparity.measure import statistics


def test_the_interval_covers_the_true_speedup_19_times_in_20():
    draw = random.Random(0).lognormvariate
    intervals = [
        statistics.speedup(*([ms * draw(0, 0.1) for _ in range(5)] for ms in (20, 10)))[1] for _ in range(1000)
    ]
    assert 930 < sum(low < 2 < high for low, high in intervals) < 970
    assert statistics.speedup([2], [1]) == (2, None)
