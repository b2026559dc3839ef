"""Warm-up and sampling, on a clock that only the pretended calls move."""

import itertools
import random
import statistics

import pytest

from opscope.worker.timing import sampling
from opscope.worker.timing.sampling import sample

pytestmark = pytest.mark.numpy1


@pytest.fixture
def calls_of(monkeypatch):
    class Clock:
        now = 0.0

        def perf_counter(self):
            return self.now

    clock = Clock()
    monkeypatch.setattr(sampling, "time", clock)

    def calls_of(durations):
        durations = iter(durations)

        def take():
            seconds = next(durations)
            clock.now += seconds
            return seconds

        return take

    return calls_of


def test_calls_that_get_faster_are_dropped_until_they_stop(calls_of):
    samples = sample(calls_of(max(0.001, 0.02 * 0.95**n) for n in itertools.count()), None, 0.2)
    assert set(samples.seconds) == {0.001}
    assert samples.settled


def test_a_slow_start_that_looked_stable_is_dropped_too(calls_of):
    samples = sample(calls_of(itertools.chain([0.02] * 22, itertools.repeat(0.005))), None, 0.2)
    assert set(samples.seconds) == {0.005}
    assert samples.warmups >= 22


def test_calls_that_never_stop_getting_faster_end_as_unsettled(calls_of):
    assert not sample(calls_of(10 * 0.9**n for n in itertools.count()), 12, 0.2).settled


def test_quick_calls_get_more_samples_than_slow_ones(calls_of):
    counts = [len(sample(calls_of(itertools.repeat(each)), None, 0.2).seconds) for each in (1e-3, 0.05, 30)]
    assert counts == [pytest.approx(200, abs=1), 20, 5]


def test_noisy_calls_get_more_samples_than_steady_ones(calls_of):
    rng = random.Random(0)
    noisy = sample(calls_of(iter(lambda: rng.uniform(0.005, 0.015), None)), None, 0.2)
    assert len(noisy.seconds) > 60
    assert noisy.settled
    assert statistics.median(noisy.seconds) == pytest.approx(0.01, rel=0.15)


def test_a_given_number_of_repeats_is_exact(calls_of):
    assert sample(calls_of(itertools.repeat(0.001)), 1, 0.2).seconds == [0.001]
