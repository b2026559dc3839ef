"""A limit on what a composite's sensitivity may excuse in 16 bits.

Sensitivity says what rounding could do, and in 16 bits that is often several percent. Most kernels widen
their inputs and round once. So an error that is large even beside the tensor's largest value passes only if
the plain implementation, run in the same dtype, shows that such an error does come about. That run never
excuses anything by itself: it may be the faulty kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from opscope.hooks.auditing.accuracy.pair import Pair
from opscope.hooks.auditing.accuracy.precision import widened
from opscope.hooks.ops.call import Array, Results
from opscope.hooks.tensors.formats import is_mask

_ULPS_OF_LARGEST = 4
"""Eight roundings that all err their furthest, and the same way."""
_TIMES_PLAIN_ERROR = 3


def ceiling_for(pair: Pair, eps: float, plain: Callable[[], Results | None]) -> float:
    """Infinite if there is no need for one. `plain` gives the replay in the device's dtypes, if it can."""
    ordinary = np.isfinite(pair.expected) & ~is_mask(pair.expected.real)

    def largest(values: Array) -> float:
        return float(np.abs(values).max(initial=0, where=ordinary & np.isfinite(values)))

    usual = _ULPS_OF_LARGEST * eps * largest(pair.expected)
    if largest(widened(pair.got) - pair.expected) <= usual or (results := plain()) is None:
        return math.inf
    other = pair.counterpart(results)
    if other is None or other.shape != pair.got.shape:
        return math.inf
    return max(usual, _TIMES_PLAIN_ERROR * largest(widened(other) - pair.expected))
