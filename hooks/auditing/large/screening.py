"""A cheaper first replay for a 16-bit op whose cost is in matrix products: those are made in float32.

It can only clear a call. One that it leaves in any doubt is judged in float64, as if there were no screen.
The replay's own error is under a hundredth of what 16 bits are allowed, as a test shows.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np

from opscope.hooks.auditing.accuracy.precision import as_autocast, converted, widened, working_eps
from opscope.hooks.auditing.judge import judge
from opscope.hooks.auditing.judgement import Judgement
from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.frameworks.replayer import Replayer
from opscope.hooks.ops.call import OpCall, Results
from opscope.hooks.ops.traits import Traits
from opscope.hooks.tensors.formats import FLOAT32_EPS
from opscope.hooks.vendors.deviation import Deviation

_SMALLEST = 1 << 16
"""Elements. A smaller call costs more in Python than in arithmetic."""


def screened(call: OpCall, got: Results, traits: Traits, deviations: Sequence[Deviation]) -> Judgement:
    """As `judge`, against the framework's own function."""
    is_large = any(array.size >= _SMALLEST for array in call.inputs)
    fits = all(array.dtype.kind in "fVb" and array.itemsize <= 4 for array in call.inputs)
    if is_large and fits and traits.engine == "matmul" and working_eps(call, got, traits) > FLOAT32_EPS:
        # Whatever makes the screen fail, the float64 replay will say if it matters.
        with contextlib.suppress(Exception), adapter(call.framework, Replayer).with_float32_products():
            expected = product_in_float32(as_autocast(call, traits)) if traits.multiplies else None
            first = judge(call, got, None, (), traits, deviations, expected)
            if _clears(first):
                return first
    return judge(call, got, None, (), traits, deviations)


def product_in_float32(call: OpCall) -> Results:
    """The results are in float64. The factors never are, which halves the memory that they take."""
    replayer = adapter(call.framework, Replayer)
    narrow = call.mapped(lambda array: converted(array, np.dtype(np.float32)))
    results = replayer.replay(replayer.resolve(call), narrow, wide=True)
    outputs = [None if output is None else widened(output) for output in results.outputs]
    return Results(outputs, {position: widened(array) for position, array in results.changed.items()})


def _clears(judgement: Judgement) -> bool:
    loss = judgement.precision_loss
    has_news = judgement.nonfinite or judgement.notes or (loss and not loss.latent)
    return judgement.score is not None and not judgement.fault and not has_news
