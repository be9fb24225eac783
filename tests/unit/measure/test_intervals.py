import numpy as np
import pytest
from scipy import stats

from torchparity.measure import intervals

# Each with its mean, its bounds, and the step between its values. The log-normal ones are skewed as KL is.
SHAPES = {
    "normal": (lambda rng, n: rng.normal(size=n), 0, (-np.inf, np.inf), 0),
    "exponential": (lambda rng, n: rng.exponential(size=n), 1, (0, np.inf), 0),
    "chi-squared": (lambda rng, n: rng.chisquare(0.3, n), 0.3, (0, np.inf), 0),
    "log-normal": (lambda rng, n: rng.lognormal(0, 1.5, n), np.exp(1.5**2 / 2), (0, np.inf), 0),
    "wide log-normal": (lambda rng, n: rng.lognormal(0, 2, n), np.exp(2), (0, np.inf), 0),
    "cosine": (lambda rng, n: 1 - rng.lognormal(-6, 1, n), 1 - np.exp(-5.5), (-1, 1), 0),
    "agreement": (lambda rng, n: rng.random(n) < 0.98, 0.98, (0, 1), 1),
    "accuracy change": (lambda rng, n: rng.choice([-1, 0, 1], n, p=[0.03, 0.96, 0.01]), -0.02, (-1, 1), 1),
}


@pytest.mark.parametrize("count", [16, 64, 500])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_intervals_hold_their_coverage(shape, count):
    draw, mean, bounds, step = SHAPES[shape]
    rng = np.random.default_rng(0)
    found = [intervals.of_mean(draw(rng, count), bounds, step) for _ in range(1000)]
    assert np.mean([low <= mean <= high for low, high in found]) >= 0.95


@pytest.mark.parametrize(("hits", "count"), [(64, 64), (60, 64), (950, 1000)])
def test_for_zeros_and_ones_it_is_the_exact_binomial_interval(hits, count):
    found = intervals.of_mean([1] * hits + [0] * (count - hits), (0, 1), 1)
    assert found == pytest.approx(tuple(stats.binomtest(hits, count).proportion_ci()), abs=2e-3)
