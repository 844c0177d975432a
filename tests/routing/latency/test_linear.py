from random import Random

import pytest

from pdrouter.routing.latency.linear import Linear
from pdrouter.routing.latency.prefill import FIRST_GUESS


def teach(model, truth, rng, since):
    for sample in range(200):
        x = rng.choice((100, 1000, 8000, 50_000))
        seconds = (truth[0] + truth[1] * x + truth[2] * x * x / 2) * rng.uniform(0.9, 1.1)
        model.learn(x, x * x / 2, seconds, 1.0, since + sample / 2)


@pytest.mark.parametrize("seed", range(20))
def test_any_speed_is_learned_after_any_other(seed):
    rng, model = Random(seed), Linear(FIRST_GUESS)
    for since in (0.0, 100.0):
        scale = 10 ** rng.uniform(-0.5, 1.5)
        truth = [scale * rng.uniform(0.3, 3) * each for each in FIRST_GUESS]
        teach(model, truth, rng, since)
        for x in (1000, 50_000):
            true = truth[0] + truth[1] * x + truth[2] * x * x / 2
            assert model.at(x, x * x / 2) == pytest.approx(true, rel=0.15)


@pytest.mark.parametrize("seconds", [0.0, -5.0, 1e9])
def test_no_timing_makes_a_time_negative_or_endless(seconds):
    model = Linear(FIRST_GUESS)
    for sample in range(50):
        model.learn(sample % 3 * 1000, 0.0, seconds, 1.0, sample)
        assert 0 < model.at(1000, 1000) < 1e15
