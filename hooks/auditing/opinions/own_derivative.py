"""Judges a hand-written backward by autograd through the op's own forward, in the reference process."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from opscope.hooks.auditing.accuracy.pair import Pair, paired
from opscope.hooks.auditing.accuracy.precision import widened, working_eps
from opscope.hooks.auditing.gaps import ON_PURPOSE
from opscope.hooks.auditing.judge import judge
from opscope.hooks.auditing.judgement import Judgement
from opscope.hooks.auditing.opinions.finite_differences import FORMULA_ERROR, as_real, scale_of
from opscope.hooks.auditing.opinions.gradient_check import check_direction, steps_for
from opscope.hooks.auditing.opinions.intent import STEPWISE, is_surrogate
from opscope.hooks.auditing.opinions.replayed import differences_in_float64, replay_wide
from opscope.hooks.frameworks.opinions import Tape
from opscope.hooks.ops.arguments import TensorSlot
from opscope.hooks.ops.call import OpCall, Results
from opscope.hooks.ops.traits import Traits
from opscope.hooks.tensors.formats import eps_of

_OVERALL_EPS = 1.5
_ONE_ELEMENT = 8.0
"""A hand-written formula rounds at other places than autograd's, so the judge's allowance alone is too tight.

A gradient must also be off by `_OVERALL_EPS` on the whole, or by `_ONE_ELEMENT` times that in one element.
"""


def judge_by_tape(call: OpCall, got: Results, tape: Tape) -> Judgement:
    slots = tuple(TensorSlot(position, call.framework) for position in range(len(call.inputs)))
    call = replace(call, template=(slots, {}), changes=())
    seen = replace(call, output_dtypes=[*call.output_dtypes, *tape.narrow_dtypes])
    traits = Traits(engine="" if call.precision.get("autocast") else tape.engine)
    pairs = paired(seen, got, replay_wide(tape, seen))
    eps = working_eps(seen, got, traits)
    scores = [_formula_error(pair, eps) for pair in pairs]
    differing = [pair for pair, score in zip(pairs, scores, strict=True) if score > 1]
    if differing and (tape.rounds or any(is_surrogate(pair.got, pair.expected) for pair in differing)):
        return Judgement(reason=ON_PURPOSE, detail=STEPWISE)
    for pair in differing:
        alone = Results([pair.got if n == pair.position else None for n in range(len(got.outputs))])
        judgement = judge(seen, alone, tape, traits=traits)
        if judgement.score is None:
            return judgement
        if (fault := judgement.fault) and (fault.kind != "wrong" or _is_confirmed(tape, call, pair)):
            message = f"{fault.message}. The reference is the derivative of the op's own forward"
            return replace(judgement, fault=replace(fault, message=message))
    return Judgement(min(max(scores, default=0.0), 1.0))


def _formula_error(pair: Pair, eps: float) -> float:
    """As a multiple of what any right formula may have. Autograd's NaNs, as behind a `where`, say nothing."""
    known = np.isfinite(pair.expected)
    sizes, errors = np.abs(pair.expected[known]), np.abs(widened(pair.got) - pair.expected)[known]
    if not errors.any():
        return 0.0
    floor = max(_OVERALL_EPS * eps, FORMULA_ERROR / 2)
    size, error = np.sqrt(np.mean(sizes**2)), np.sqrt(np.mean(errors**2))
    score = max(error / size, np.max(errors / (sizes + size)) / _ONE_ELEMENT) / floor
    return float(np.nan_to_num(score, nan=np.inf))


def _is_confirmed(function: Callable[..., Any], call: OpCall, pair: Pair) -> bool:
    """Whether finite differences side with autograd. At a kink or a tie, other gradients are right too."""
    differences = differences_in_float64(function, call, pair.position, pair.got)
    errors = np.nan_to_num(differences.gradient - as_real(pair.expected))
    direction = np.sign(errors) * (np.abs(errors) > np.abs(errors).max() / 16) * scale_of(differences.point)
    return check_direction(differences, direction, steps_for(eps_of("float64"))).discrepancy is not None
