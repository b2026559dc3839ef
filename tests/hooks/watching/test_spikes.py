import math

import numpy as np
import pytest

from opscope.hooks.watching.spikes import Spikes


def spikes_in(losses, trained=lambda step: "model"):
    spikes = Spikes()
    return [step for step, loss in enumerate(losses) if spikes.add(trained(step), loss, 1.0)]


@pytest.mark.parametrize("level", [-2.0, 1e-6, 2.0])
@pytest.mark.parametrize("jump", [2.0, math.inf, math.nan])
def test_a_jump_is_a_spike_at_any_level_and_noise_is_none(level, jump):
    losses = level * np.random.default_rng(0).normal(1, 0.1, 2000)
    losses[1500] += abs(level) * jump
    assert spikes_in(losses) == [1500]


def test_models_that_take_turns_each_have_their_own_level():
    assert spikes_in([1.0, 50.0] * 10 + [20.0, 50.0], trained=lambda step: step % 2) == [20]
