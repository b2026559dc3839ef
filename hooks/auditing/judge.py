"""Judges one call of an op against a float64 replay from the same inputs. See docs/judging.md.

Most calls pass on one replay. Only the others are replayed further, to learn the scale of the values that a
correct kernel rounds on its way.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opscope.hooks.auditing.accuracy.allowance import perturbation_eps
from opscope.hooks.auditing.accuracy.ceiling import ceiling_for
from opscope.hooks.auditing.accuracy.conditioning import sensitivities
from opscope.hooks.auditing.accuracy.criteria import (
    HIGHEST_SCORE,
    Criterion,
    ExactCriterion,
    RoundedCriterion,
    StatedCriterion,
)
from opscope.hooks.auditing.accuracy.deviations import Deviation, deviations_for, note_on
from opscope.hooks.auditing.accuracy.op_class import OpClass, class_of, refined
from opscope.hooks.auditing.accuracy.pair import Mismatch, Pair, paired
from opscope.hooks.auditing.accuracy.partial_sums import partial_sums
from opscope.hooks.auditing.accuracy.precision import as_autocast, largest_finite, widened, working_eps
from opscope.hooks.auditing.accuracy.ties import untied
from opscope.hooks.auditing.accuracy.tolerance import Tolerance
from opscope.hooks.auditing.diagnostics.lint import lint
from opscope.hooks.auditing.diagnostics.nonfinite_origin import nonfinite_origin_in
from opscope.hooks.auditing.judgement import Fault, Judgement
from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.frameworks.replayer import NO_KERNEL, REFERENCE_FAILED, NoReference, Replayer
from opscope.hooks.ops.call import Array, OpCall, Results
from opscope.hooks.ops.traits import NOT_UNIQUE, Traits
from opscope.hooks.tensors.formats import FLOAT32_EPS, eps_of, limits_of


def judge(
    call: OpCall,
    got: Results,
    function: Callable[..., Any] | None = None,
    tolerances: Sequence[Tolerance | None] = (),
    traits: Traits | None = None,
    deviations: Sequence[Deviation] | None = None,
    expected: Results | None = None,
) -> Judgement:
    """Judges `got`, which the device gave for `call`.

    The reference is `function`, or else the framework's own function that the call names. `tolerances`
    replace the judge's allowance, one for each output or gradient. `traits` and `deviations` are those of the
    call, if another process has looked them up. `expected` stands in for the first replay.
    """
    try:
        with np.errstate(all="ignore"):
            call = replace(call, changes=call.changes or tuple(got.changed))
            return _Check(call, got, function, traits).decide(
                tolerances, deviations_for(call) if deviations is None else deviations, expected
            )
    except NoReference as error:
        return Judgement(reason=error.reason, detail=error.detail)
    except Mismatch as error:
        return Judgement(HIGHEST_SCORE, fault=Fault("wrong", str(error)))


class _Check:
    def __init__(
        self, call: OpCall, got: Results, function: Callable[..., Any] | None, traits: Traits | None
    ) -> None:
        self._replayer = adapter(call.framework, Replayer)
        self._traits = refined(call, traits or self._replayer.traits(call))
        if self._traits.skip and function is None:
            raise NoReference(self._traits.skip)
        self._call, self._got = call, got
        self._seen = as_autocast(call, self._traits)
        self._own = function is None
        self._function = function or self._replayer.resolve(call)
        self._eps = working_eps(call, got, self._traits)

    def decide(
        self,
        tolerances: Sequence[Tolerance | None],
        deviations: Sequence[Deviation],
        expected: Results | None,
    ) -> Judgement:
        call, traits = self._call, self._traits
        if self._only_moves() and self._same_bits():
            return Judgement(0.0)
        pairs = self._pairs(expected or self._replay(self._seen.mapped(widened)))
        stated = dict(enumerate(tolerances))
        criteria = [self._criterion(pair, stated.get(pair.position)) for pair in pairs]
        doubtful = [each for each in criteria if isinstance(each, RoundedCriterion) and each.score > 1]
        needed = self._reconsider(doubtful, deviations) if doubtful else []

        failed = [criterion for criterion in criteria if criterion.score > 1]
        certain = [
            t for t in failed if not traits.loose or not (call.backward or t.pair.position in traits.loose)
        ]
        if certain:
            worst = max(certain, key=lambda criterion: criterion.score)
            fault = replace(worst.fault(call), corrupts=_is_off_by_orders(worst.pair))
            return Judgement(min(worst.score, HIGHEST_SCORE), fault=fault)
        if failed:
            raise NoReference(NOT_UNIQUE)
        origins = (
            nonfinite_origin_in(call, each.pair, traits.pointwise) for each in criteria if each.nonfinite
        )
        score = max((criterion.score for criterion in criteria), default=0.0)
        return Judgement(
            score,
            nonfinite=next(filter(None, origins), None),
            precision_loss=lint(call, pairs, traits, self._replay),
            notes=tuple(dict.fromkeys(note_on(deviation, call) for deviation in needed)),
        )

    def _replay(self, call: OpCall, noise: float = 0, wide: bool = True) -> Results:
        try:
            return self._replayer.replay(self._function, call, wide=wide, noise=noise)
        except NoReference:
            raise
        except Exception as error:
            first_line = f"{type(error).__name__}: {error}".partition("\n")[0][:300]
            missing = self._own and isinstance(error, NotImplementedError)
            raise NoReference(NO_KERNEL if missing else REFERENCE_FAILED, first_line) from error

    def _narrow(self) -> Results | None:
        """The replay in the device's own dtypes, if the CPU has a kernel for them."""
        call = self._seen
        inputs = [a.copy("K") if n in call.changes or not self._own else a for n, a in enumerate(call.inputs)]
        try:
            return self._replay(replace(call, inputs=inputs), wide=False)
        except NoReference:
            return None

    def _only_moves(self) -> bool:
        call, traits = self._call, self._traits
        if not traits.moves or not self._own:
            return False
        if traits.promotes and len({bool(limits_of(array.dtype)) for array in call.inputs}) > 1:
            return False
        if not traits.casts:
            return not (call.backward and traits.gathers)
        return bool(call.inputs) and len({*call.output_dtypes, *(a.dtype.name for a in call.inputs)}) == 1

    def _same_bits(self) -> bool:
        narrow = self._narrow()
        return narrow is not None and all(_identical(pair) for pair in paired(self._call, self._got, narrow))

    def _pairs(self, expected: Results) -> list[Pair]:
        call, traits = self._call, self._traits
        got = self._got
        if traits.ignored and not call.backward:  # Devices differ even in the shapes of these.
            outputs = [None if n in traits.ignored else each for n, each in enumerate(got.outputs)]
            got = replace(got, outputs=outputs)
        pairs = paired(call, got, expected)
        if traits.signs and not call.backward:
            pairs = [replace(pair, got=np.abs(pair.got), expected=np.abs(pair.expected)) for pair in pairs]
        return [untied(call, pair, traits, self._eps) for pair in pairs] if traits.ties else pairs

    def _criterion(self, pair: Pair, tolerance: Tolerance | None) -> Criterion:
        if tolerance:
            return StatedCriterion(pair, tolerance)
        if limits_of(pair.got.dtype):
            return self._rounded(pair)
        return self._exact(pair)

    def _rounded(self, pair: Pair) -> RoundedCriterion:
        criterion = RoundedCriterion(pair, self._seen, self._traits, self._eps)
        # A gradient's formula may overflow on its way, or use a forward result that did, on any device.
        if math.isinf(criterion.score) and self._call.backward and (narrow := self._narrow()):
            alike = pair.counterpart(narrow)
            if alike is not None and (np.isfinite(pair.got) | ~np.isfinite(alike)).all():
                criterion.excuse_nonfinite()
        return criterion

    def _exact(self, pair: Pair) -> ExactCriterion:
        criterion = ExactCriterion(pair)
        # A threshold is rounded to the inputs' dtype before they are compared with it.
        if criterion.score > 1 and self._eps and not self._traits.ties and (narrow := self._narrow()):
            criterion.excuse(pair.got == pair.counterpart(narrow))
        if criterion.score > 1 and self._traits.casts:
            criterion.excuse(_undefined_as(pair.got.dtype, self._call.inputs[0], pair.got.shape))
        return criterion

    def _reconsider(self, criteria: list[RoundedCriterion], known: Sequence[Deviation]) -> list[Deviation]:
        """Allows for what a kernel rounds on its way, and gives the deviations that had to be allowed too."""
        op_class = class_of(self._seen, self._traits)
        if op_class is not OpClass.MOVE:
            self._measure_scales(criteria, op_class)
        needed = [row for row in known for each in criteria if each.score > 1 and each.allow(row)]
        # The plain run is on the CPU, so it shows that back end's deviations and no other's.
        has_ceiling = self._call.device == "cpu" if needed else op_class is OpClass.COMPOSITE
        if has_ceiling and self._eps > FLOAT32_EPS:
            for criterion in criteria:
                if criterion.score <= 1 and eps_of(criterion.pair.dtype) == self._eps:
                    with self._replayer.on_one_thread():  # One running total errs more than several do.
                        criterion.limit(ceiling_for(criterion.pair, self._eps, self._narrow))
        return needed

    def _measure_scales(self, criteria: list[RoundedCriterion], op_class: OpClass) -> None:
        call, traits = self._seen, self._traits
        doubtful = {criterion.pair: criterion for criterion in criteria}
        if op_class is OpClass.SUM:
            estimates = partial_sums(call, traits, self._replay, doubtful)
        else:
            eps = perturbation_eps(call, traits, self._eps)
            estimates = sensitivities(call, traits, eps, self._replay, doubtful)
        for scales in estimates:
            for pair, scale in scales.items():
                if not doubtful[pair].rescore(scale):
                    del doubtful[pair]
            if not doubtful:
                return


def _is_off_by_orders(pair: Pair) -> bool:
    got, expected = largest_finite(pair.got), largest_finite(pair.expected)
    return got > 16 * expected or expected > 16 * got


def _identical(pair: Pair) -> bool:
    if pair.got.dtype != pair.expected.dtype:
        return False
    bits = f"u{pair.got.itemsize}" if pair.got.itemsize <= 8 else pair.got.dtype
    got, expected = pair.rows(pair.got.view(bits)), pair.rows(pair.expected.view(bits))
    return all((got[block] == expected[block]).all() for block in pair.blocks())


def _undefined_as(dtype: np.dtype[Any], source: Array, shape: tuple[int, ...]) -> Array:
    """Where a float does not fit an integer dtype, devices differ in what a cast gives."""
    if dtype.kind not in "iu" or source.shape != shape or not limits_of(source.dtype):
        return np.zeros(shape, bool)
    limits, values = np.iinfo(dtype), widened(source).real
    fits: Array = (values > float(limits.min) - 1) & (values < math.nextafter(float(limits.max) + 1, 0))
    return ~fits
