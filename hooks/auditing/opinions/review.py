"""The reference process's whole word on a call: the judge's, and the second opinion that fits the op."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opscope.hooks.auditing.accuracy.criteria import HIGHEST_SCORE
from opscope.hooks.auditing.accuracy.deviations import Deviation
from opscope.hooks.auditing.accuracy.pair import paired
from opscope.hooks.auditing.accuracy.precision import largest_finite, widened, working_eps
from opscope.hooks.auditing.accuracy.tolerance import Tolerance
from opscope.hooks.auditing.digests import hash_of
from opscope.hooks.auditing.judge import judge
from opscope.hooks.auditing.judgement import Judgement
from opscope.hooks.auditing.opinions.built_in import BuiltInOpinions
from opscope.hooks.auditing.opinions.factorizations import judge_factorization
from opscope.hooks.auditing.opinions.own_derivative import judge_by_tape
from opscope.hooks.auditing.opinions.replayed import replay_wide
from opscope.hooks.frameworks.opinions import Opinions, Tape
from opscope.hooks.frameworks.registry import adapter, provides
from opscope.hooks.frameworks.replayer import Replayer
from opscope.hooks.ops.call import OpCall, Results
from opscope.hooks.ops.traits import NOT_UNIQUE, Traits


class Review:
    """Serves one audit."""

    def __init__(self) -> None:
        self._built_in = BuiltInOpinions()
        self._same_factors: set[Hashable] = set()
        """The factorizations that chose as their replay does, so that their gradients have one answer."""

    @np.errstate(all="ignore")
    def judge(
        self,
        call: OpCall,
        got: Results,
        function: Callable[..., Any] | None,
        tolerances: Sequence[Tolerance | None],
        traits: Traits | None,
        deviations: Sequence[Deviation],
    ) -> Judgement:
        if isinstance(function, Tape):
            return judge_by_tape(call, got, function)
        judgement = judge(call, got, function, tolerances, traits, deviations)
        if function or any(tolerances):
            return judgement
        return self.with_second_opinion(call, got, traits, deviations, judgement)

    def with_second_opinion(
        self,
        call: OpCall,
        got: Results,
        traits: Traits | None,
        deviations: Sequence[Deviation],
        judgement: Judgement,
    ) -> Judgement:
        """`judgement` is the judge's, against the framework's own function."""
        if not call.builtin or not provides(call.framework, Opinions):
            return judgement
        traits = traits or adapter(call.framework, Replayer).traits(call)
        if traits.loose and not call.backward:
            if judgement.score is not None and not judgement.fault and _chose_alike(call, got, traits):
                self._same_factors.add(_identity(call))
            return _by_residual(call, got, traits, judgement)
        if judgement.reason == NOT_UNIQUE and _identity(call) in self._same_factors:
            return judge(call, got, None, (), replace(traits, loose=()), deviations)
        if judgement.score is None or judgement.fault:
            return judgement
        call = replace(call, changes=call.changes or tuple(got.changed))
        fault = self._built_in.fault_in(call, got, traits, deviations)
        return Judgement(fault.excess or HIGHEST_SCORE, fault=fault) if fault else judgement


def _identity(call: OpCall) -> Hashable:
    return call.function, repr(call.template), *map(hash_of, call.inputs)


def _chose_alike(call: OpCall, got: Results, traits: Traits) -> bool:
    """Whether the factors have the replay's signs, order and pivots. Another choice is far from them."""
    if not any(call.requires_grad):
        return False
    replayed = replay_wide(adapter(call.framework, Replayer).resolve(call), call)
    reach = math.sqrt(working_eps(call, got, traits))
    return all(
        np.abs(pair.got - pair.expected).max() <= reach * largest_finite(pair.expected)
        for pair in paired(call, got, replayed)
    )


def _by_residual(call: OpCall, got: Results, traits: Traits, first: Judgement) -> Judgement:
    """The replay's word stands on shapes, on NaN, and on values that are unique, such as singular values."""
    if first.score is None and first.reason != NOT_UNIQUE:
        return first
    if first.fault and (first.fault.worst is None or first.fault.kind != "wrong"):
        return first
    wide = call.mapped(widened)
    outputs = [None if output is None else widened(output) for output in got.outputs]
    if not wide.inputs[0].size or not all(
        np.isfinite(a).all() for a in (wide.inputs[0], *outputs) if a is not None
    ):
        return first
    factorization = adapter(call.framework, Opinions).factorization(wide, Results(outputs))
    if factorization is None or not all(np.isfinite(factor).all() for factor in factorization.left):
        return first
    second = judge_factorization(
        factorization, working_eps(call, got, traits), max(call.inputs[0].shape[-2:])
    )
    return first if first.fault and second.fault else second
