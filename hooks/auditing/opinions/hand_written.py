"""Checks a hand-written backward against the op's own forward, which is run again where the program is."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from opscope.hooks.auditing.accuracy.criteria import HIGHEST_SCORE
from opscope.hooks.auditing.accuracy.precision import widened
from opscope.hooks.auditing.gaps import ON_PURPOSE, TOO_NOISY
from opscope.hooks.auditing.judgement import Fault, Judgement
from opscope.hooks.auditing.opinions import intent
from opscope.hooks.auditing.opinions.call_kind import kind_of
from opscope.hooks.auditing.opinions.finite_differences import (
    FORMULA_ERROR,
    Differences,
    as_real,
    random_shift,
    shifted,
)
from opscope.hooks.auditing.opinions.gradient_check import check_gradient, fault_of, is_stepwise
from opscope.hooks.auditing.opinions.opinion import Opinion
from opscope.hooks.auditing.opinions.program_state import ProgramState
from opscope.hooks.auditing.opinions.replayed import forward_with, weighted, weights_of
from opscope.hooks.auditing.reference.process import REFERENCE
from opscope.hooks.frameworks.opinions import Rerun, Tape
from opscope.hooks.frameworks.replayer import NOT_REPEATABLE, NoReference
from opscope.hooks.ops.call import Array, OpCall, Results
from opscope.hooks.ops.input_names import with_names
from opscope.hooks.tensors.formats import eps_of

_SAMPLE = 4096
_SHORT_STEP, _LONG_STEP = 1 / 16, 1 / 4


class HandWritten(Opinion):
    failure = NOT_REPEATABLE

    def __init__(
        self, rerun: Rerun, outputs: Sequence[Array], note: Callable[[str], None], passed: set[Hashable]
    ) -> None:
        """`passed` holds the kinds of call that have passed in this audit. They get fewer directions."""
        self._rerun, self._note, self._passed = rerun, note, passed
        self._samples = [_sample(output) for output in outputs]

    def before_backward(self) -> None:
        self._rerun.before_backward()

    def judge(self, call: OpCall, got: Results) -> Judgement | None:
        if not call.backward or not weights_of(call):
            return None
        check, kind = _Check(self._rerun, call, got), kind_of(call)
        check.require_same(self._samples)
        judgement = check.judge(thorough=kind not in self._passed)
        if judgement.score is not None and not judgement.fault:
            self._passed.add(kind)
            judgement = self._with_missing_gradients(check, call, judgement)
        if judgement.fault and judgement.fault.kind == "wrong":
            if check.is_identity():
                judgement = Judgement(reason=ON_PURPOSE, detail=intent.IDENTITY)
            elif self._rerun.backward_communicated():
                judgement = Judgement(reason=ON_PURPOSE, detail=intent.OTHER_RANKS)
        if judgement.reason == ON_PURPOSE:
            self._note(f"The gradient of {call.op} is not its forward's derivative: {judgement.detail}.")
        return judgement

    def _with_missing_gradients(self, check: _Check, call: OpCall, judgement: Judgement) -> Judgement:
        """No gradient for an activation may be a stop-gradient. A parameter without one never trains."""
        for position in check.ignored_inputs():
            missing = f"gives no gradient for input {position}, which requires one and changes the result"
            if position in self._rerun.parameters:
                return Judgement(HIGHEST_SCORE, fault=Fault("wrong", f"it {missing}"))
            self._note(f"The backward of {call.op} {with_names(missing, call.input_names)}.")
        return judgement


class _Check:
    """One backward pass."""

    def __init__(self, rerun: Rerun, call: OpCall, got: Results) -> None:
        self._rerun, self._call, self._got = rerun, call, got
        self._state = ProgramState(rerun.roots, call.framework)
        graded = [call.inputs[position] for position in rerun.differentiable]
        self._eps = max(eps_of(array.dtype) for array in (*graded, *weights_of(call)))
        with self._state.kept():
            self._outputs, self._tape = rerun.traced(forward_with(call, {}))

    def require_same(self, samples: list[Array]) -> None:
        """`samples` are of the outputs that the program got."""
        pairs = zip(weighted(self._call, self._outputs), weighted(self._call, samples), strict=True)
        if any(self._differ(_sample(output), sample) for output, sample in pairs):
            raise NoReference(NOT_REPEATABLE, "run again from the same inputs, it gave other results")

    def judge(self, thorough: bool) -> Judgement:
        if intent.passes_straight_through(self._call, self._got, self._outputs):
            return Judgement(reason=ON_PURPOSE, detail=intent.STRAIGHT_THROUGH)
        if self._tape and self._is_whole(self._tape):
            judgement = REFERENCE.judge(self._call, self._got, self._tape)
            if judgement.score is not None or judgement.reason == ON_PURPOSE:
                return judgement
        return self._by_differences(thorough)

    def ignored_inputs(self) -> Iterator[int]:
        """Those that require a gradient and change the outputs, and were given none."""
        for position in self._rerun.differentiable:
            if self._got.outputs[position] is None and position not in self._call.repeats:
                moved = self._run(self._nearby([position], _LONG_STEP))
                if any(map(self._differ, moved, weighted(self._call, self._outputs))):
                    yield position

    def is_identity(self) -> bool:
        """It is tried on other inputs, since adding a bias that is still 0 changes nothing either."""
        nearby = self._nearby(self._rerun.differentiable, _LONG_STEP)
        return intent.is_identity(nearby.inputs, self._run(nearby))

    def _run(self, forward: OpCall) -> list[Array]:
        with self._state.kept():
            return weighted(self._call, self._rerun.outputs(forward))

    def _differ(self, first: Array, second: Array) -> bool:
        """By more than atomic additions in another order explain."""
        ours, theirs = (np.nan_to_num(widened(array), posinf=0, neginf=0) for array in (first, second))
        return bool(np.linalg.norm(ours - theirs) > max(self._eps, FORMULA_ERROR) * np.linalg.norm(theirs))

    def _nearby(self, positions: Sequence[int], step: float) -> OpCall:
        generator, values = np.random.default_rng(0), {}
        for position in positions:
            if (value := self._call.inputs[position]).size:
                values[position] = shifted(value, random_shift(as_real(value), step, generator))
        return forward_with(self._call, values)

    def _is_whole(self, tape: Tape) -> bool:
        """A tape misses what went through NumPy, a Python number or a raw pointer. Other inputs show that."""
        nearby = self._nearby(self._rerun.differentiable, _SHORT_STEP)
        if (played := self._rerun.played(tape, nearby)) is None:
            return False
        return all(map(intent.same_values, weighted(self._call, played), self._run(nearby)))

    def _by_differences(self, thorough: bool) -> Judgement:
        scores, fault = [], None
        for position, gradient in enumerate(self._got.outputs):
            if gradient is None or not gradient.size:
                continue
            differences = self._differences(position, gradient)
            check = check_gradient(differences, self._eps, thorough)
            if check.discrepancy and is_stepwise(differences, check.discrepancy.step):
                return Judgement(reason=ON_PURPOSE, detail=intent.STEPWISE)
            if check.discrepancy and not fault:
                fault = fault_of(check.discrepancy, differences, self._call, position, gradient)
            scores.append(check.score)
        if fault:
            return Judgement(fault.excess, fault=fault)
        if None in scores:
            return Judgement(reason=TOO_NOISY)
        return Judgement(max(filter(None, scores), default=0.0))

    def _differences(self, position: int, gradient: Array) -> Differences:
        def evaluate(value: Array) -> list[Array]:
            return self._run(forward_with(self._call, {position: value}))

        return Differences(evaluate, self._call.inputs[position], gradient, weights_of(self._call), self._eps)


def _sample(array: Array) -> Array:
    return widened(array.flat[:: max(1, array.size // _SAMPLE) | 1])
