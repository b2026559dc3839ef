"""Finds out whether a float64 replay deserves the name: some of MindSpore's kernels compute in float32.

The inputs are moved twice by the same tiny step. In float64, the results then move twice by nearly the same
amount. Where float32 is involved, its rounding makes the two moves differ by a good part of their size.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from opscope.hooks.ops.call import Array, OpCall, Results

_STEP = 2.0**-21
_UNEVEN = 1e-3
"""Sound kernels stay near `_STEP`, and those that round to float32 reach 0.01 and more."""


def computes_in_float64(run: Callable[[OpCall], Results], call: OpCall) -> bool | None:
    """None if these inputs can't tell, as when nothing in the results moves."""
    verdicts = []
    for start, middle, end in zip(*(_floats(run(_moved(call, steps))) for steps in range(3)), strict=True):
        if not start.shape == middle.shape == end.shape:
            return None
        finite = np.isfinite(start) & np.isfinite(middle) & np.isfinite(end)
        start, middle, end = start[finite], middle[finite], end[finite]
        move = np.abs(end - start)
        moving = move > np.abs(start) * 2.0**-40
        if _fits(end, np.float32) and not _fits(np.frexp(end)[0], np.float16):
            verdicts.append(False)  # Rounded to float32, which no plain value such as 0.5 or 3 explains.
        elif moving.any():
            # The median, because a few elements may cross a kink or a step.
            verdicts.append(np.median(np.abs(start - 2 * middle + end)[moving] / move[moving]) < _UNEVEN)
    return all(verdicts) if verdicts else None


def _moved(call: OpCall, steps: int) -> OpCall:
    generator = np.random.default_rng(0)

    def move(array: Array) -> Array:
        if array.dtype.kind not in "fc":
            return array
        # Toward zero, since a domain such as a probability's ends on the other side.
        return np.asarray(array * (1 - (steps + 1) * _STEP * generator.uniform(0.25, 1, array.shape)))

    return call.mapped(move)


def _floats(results: Results) -> list[Array]:
    arrays = (*results.outputs, *results.changed.values())
    return [
        array.real.ravel().astype(np.float64)
        for array in arrays
        if array is not None and array.dtype.kind in "fc"
    ]


def _fits(values: Array, dtype: type[np.floating]) -> bool:
    return bool((values.astype(dtype) == values).all())
