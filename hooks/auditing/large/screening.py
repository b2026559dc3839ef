"""A cheaper first replay for a 16-bit op whose cost is in matrix products: those are made in float32.

It can only clear a call. One that it leaves in any doubt is judged in float64, as if there were no screen.
"""

from __future__ import annotations

from collections.abc import Sequence

from opscope.hooks.auditing.accuracy.precision import working_eps
from opscope.hooks.auditing.judge import judge
from opscope.hooks.auditing.judgement import Judgement
from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.frameworks.replayer import Replayer
from opscope.hooks.ops.call import OpCall, Results
from opscope.hooks.ops.traits import Traits
from opscope.hooks.tensors.formats import FLOAT32_EPS
from opscope.hooks.vendors.deviation import Deviation

CLEARLY_RIGHT = 0.8
"""The highest score that clears. The rest of the allowance covers the replay's own error, as a test shows."""
_SMALLEST = 1 << 16
"""Elements. A smaller call costs more in Python than in arithmetic."""


def screened(call: OpCall, got: Results, traits: Traits, deviations: Sequence[Deviation]) -> Judgement:
    """As `judge`, against the framework's own function."""
    is_large = any(array.size >= _SMALLEST for array in call.inputs)
    if is_large and traits.engine == "matmul" and working_eps(call, got, traits) > FLOAT32_EPS:
        with adapter(call.framework, Replayer).with_float32_products():
            first = judge(call, got, None, (), traits, deviations)
        if _clears(first):
            return first
    return judge(call, got, None, (), traits, deviations)


def _clears(judgement: Judgement) -> bool:
    loss = judgement.precision_loss
    has_news = judgement.nonfinite or judgement.notes or (loss and not loss.latent)
    return judgement.score is not None and judgement.score <= CLEARLY_RIGHT and not has_news
