"""How far apart rounding and quantisation may put the results of many ops. All errors are relative.

`scripts/bench/splits.py` measures how much of each allowance correct runs use.
"""

from __future__ import annotations

import math

ESTIMATE_SPREAD = 2
"""How far an error that is estimated from summaries may be above the true one."""
UNSETTLED = 0.02
"""The error in a module's result from a parameter that wanders, since nothing depends on it."""
_SLACK = 3
_LEAST_ROUNDING = 1e-5
"""Two right algorithms differ by many ulps of float32, as the one-pass and two-pass variances do."""
_SMALL = 1e-3
_GAIN_OF_LARGE_ERRORS = 2
"""An op's gain is estimated for noise of one size everywhere. A large error follows the values' sizes."""
_NEVER_ROUNDING = 0.25
_STEPS = 5
"""A quantised layer errs by 0.3 steps, times the largest of its values over their typical size."""
_MOST_QUANTISED = 0.3


def rounding_of(eps: float) -> float:
    return max(eps / 2, min(100 * eps, _LEAST_ROUNDING))


def forward(noise: float, rounding: float, gain: float, step: float) -> float:
    """For a module's result. `noise` is its inputs' error, and `step` that of any quantisation."""
    amplified = max(
        gain * (rounding + min(noise, _SMALL)), min(gain, _GAIN_OF_LARGE_ERRORS) * (rounding + noise)
    )
    allowed = min(_SLACK * amplified, max(_NEVER_ROUNDING, (_SLACK - 0.5) * noise))
    return math.hypot(allowed, min(_STEPS * step, _MOST_QUANTISED))


def region(eps: float, ops: int) -> float:
    """For the result of compiled code, which fuses and reorders its ops. Their errors add as squares."""
    return min(_SLACK * rounding_of(eps) * math.sqrt(ops), max(_SLACK * eps, _SMALL / 4))


def backward(noise: float, *, has_kinks: bool) -> float:
    """For a gradient. Where noise takes values across a kink, as a ReLU's, it grows to its square root."""
    return 3 * math.sqrt(noise) if has_kinks else min(30 * noise, 2 * math.sqrt(noise))


def drift(error: float, update: float) -> float:
    """What an update adds to the weights' error. `update` is relative to them. `error` is the gradient's.

    An optimizer such as Adam takes a whole step wherever noise turns the sign of a gradient.
    """
    return 2 * update * math.sqrt(error)


def flipped_rows(noise: float, rows: int, of_all: int) -> int:
    """How many of a tensor's rows a router may send elsewhere, if `of_all` rows pass it in the step."""
    share = min(0.25, 10 * noise)
    return math.ceil(share * rows) if share * of_all > 0.1 else 0
