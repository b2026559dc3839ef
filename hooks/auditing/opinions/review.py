"""The reference process's whole word on a call: the judge's, and the second opinion that fits the op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opscope.hooks.auditing.accuracy.criteria import HIGHEST_SCORE
from opscope.hooks.auditing.accuracy.deviations import Deviation
from opscope.hooks.auditing.accuracy.precision import widened, working_eps
from opscope.hooks.auditing.accuracy.tolerance import Tolerance
from opscope.hooks.auditing.judge import judge
from opscope.hooks.auditing.judgement import Judgement
from opscope.hooks.auditing.opinions.built_in import BuiltInOpinions
from opscope.hooks.auditing.opinions.factorizations import judge_factorization
from opscope.hooks.auditing.opinions.own_derivative import judge_by_tape
from opscope.hooks.frameworks.opinions import Opinions, Tape
from opscope.hooks.frameworks.registry import adapter, provides
from opscope.hooks.frameworks.replayer import Replayer
from opscope.hooks.ops.call import OpCall, Results
from opscope.hooks.ops.traits import NOT_UNIQUE, Traits


class Review:
    """Serves one audit."""

    def __init__(self) -> None:
        self._built_in = BuiltInOpinions()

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
            return _by_residual(call, got, traits, judgement)
        if judgement.score is None or judgement.fault:
            return judgement
        call = replace(call, changes=call.changes or tuple(got.changed))
        fault = self._built_in.fault_in(call, got, traits, deviations)
        return Judgement(fault.excess or HIGHEST_SCORE, fault=fault) if fault else judgement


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
