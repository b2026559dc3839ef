"""Distances that are estimated from summaries, beside the exact ones."""

import numpy as np
import pytest

from opscope.client.comparison.distance import distance
from opscope.hooks import capture, wrap_primitive

pytestmark = pytest.mark.numpy1


def both_distances(a, b):
    for tensors in (False, True):
        with capture(tensors=tensors) as trace:
            wrap_primitive(np.add)(a, b)
        yield distance(*trace[0].inputs)


@pytest.mark.parametrize("scale", [0.3, 1.05, 3, -1])
def test_the_error_of_a_wrong_scale_is_estimated_closely(scale):
    for a, noise in np.random.default_rng(0).standard_normal((20, 2, 500)):
        estimate, exact = both_distances(a, scale * (a + noise / 200))
        assert estimate.estimated and not exact.estimated
        assert estimate.error == pytest.approx(exact.error, rel=0.02)


@pytest.mark.parametrize("share", [1e-4, 0.1, 1, 100])
def test_an_estimate_agrees_with_the_norms_and_the_cosine(share):
    ratios = []
    for a, noise in np.random.default_rng(0).standard_normal((30, 2, 500)):
        estimate, exact = both_distances(a, a + share * noise)
        implied = np.sqrt(1 + estimate.scale**2 - 2 * estimate.scale * estimate.cosine)
        assert estimate.error == pytest.approx(implied / max(1, estimate.scale), rel=1e-5)
        ratios.append(estimate.error / exact.error)
    assert np.median(ratios) == pytest.approx(1, abs=0.2)
