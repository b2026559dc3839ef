"""Lint for precision: results that are correct, in a dtype that cannot hold what they mean.

It is apart from the accuracy check, and sees only calls that passed it. Each rule has an id.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from opscope.hooks.auditing.accuracy.pair import Pair
from opscope.hooks.auditing.diagnostics.latent_loss import latent_loss_in
from opscope.hooks.auditing.diagnostics.precision_loss import precision_loss_in
from opscope.hooks.auditing.judgement import Fault
from opscope.hooks.frameworks.replayer import NoReference
from opscope.hooks.ops.call import OpCall, Results
from opscope.hooks.ops.traits import Traits


def lint(
    call: OpCall, pairs: list[Pair], traits: Traits, replay: Callable[[OpCall], Results]
) -> Fault | None:
    """The first rule that a result breaks. `replay` runs a float64 call."""
    if len(pairs) == 1 and pairs[0].got.dtype.kind in "iu" and pairs[0].got.itemsize < 8:
        pairs = [_unbounded(call, pairs[0], traits, replay)]
    losses = (precision_loss_in(call, pair, traits) or latent_loss_in(call, pair, traits) for pair in pairs)
    return next(filter(None, losses), None)


def _unbounded(call: OpCall, pair: Pair, traits: Traits, replay: Callable[[OpCall], Results]) -> Pair:
    """A pair of narrow integers, expecting their true values instead of what those wrap to."""
    true = call.inputs[0] if traits.casts and call.inputs and not call.changes else None
    if traits.counts:
        try:
            true = pair.counterpart(replay(call.mapped(lambda array: array.astype(np.float64))))
        except NoReference:
            return pair
    return replace(pair, expected=true) if true is not None and true.shape == pair.got.shape else pair
