"""Judges one call of an op against a float64 replay from the same inputs. See docs/judging.md.

Most calls pass on one replay, within what rounding and accumulation explain. Only the others are replayed
with jitter, to learn how much more their conditioning explains.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opscope.hooks.auditing.accuracy.conditioning import jittered_replays
from opscope.hooks.auditing.accuracy.criteria import (
    HIGHEST_SCORE,
    Criterion,
    ExactCriterion,
    RoundedCriterion,
    StatedCriterion,
)
from opscope.hooks.auditing.accuracy.pair import Mismatch, Pair, paired
from opscope.hooks.auditing.accuracy.precision import as_autocast, largest_finite, widened, working_eps
from opscope.hooks.auditing.accuracy.ties import untied
from opscope.hooks.auditing.accuracy.tolerance import Tolerance
from opscope.hooks.auditing.diagnostics.latent_loss import latent_loss_in
from opscope.hooks.auditing.diagnostics.nonfinite_origin import nonfinite_origin_in
from opscope.hooks.auditing.diagnostics.precision_loss import precision_loss_in
from opscope.hooks.auditing.judgement import Fault, Judgement
from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.frameworks.replayer import NO_KERNEL, REFERENCE_FAILED, NoReference, Replayer
from opscope.hooks.ops.call import Array, OpCall, Results
from opscope.hooks.ops.traits import NOT_UNIQUE, Traits
from opscope.hooks.tensors.formats import limits_of


def judge(
    call: OpCall,
    got: Results,
    function: Callable[..., Any] | None = None,
    tolerances: Sequence[Tolerance | None] = (),
    traits: Traits | None = None,
) -> Judgement:
    """Judges `got`, which the device gave for `call`.

    The reference is `function`, or else the framework's own function that the call names. `tolerances`
    replace the judge's allowance, one for each output or gradient. `traits` are the call's, if known.
    """
    try:
        with np.errstate(all="ignore"):
            call = replace(call, changes=call.changes or tuple(got.changed))
            return _Check(call, got, function, traits).decide(tolerances)
    except NoReference as error:
        return Judgement(reason=error.reason, detail=error.detail)
    except Mismatch as error:
        return Judgement(HIGHEST_SCORE, fault=Fault("wrong", str(error)))


class _Check:
    def __init__(
        self, call: OpCall, got: Results, function: Callable[..., Any] | None, traits: Traits | None
    ) -> None:
        self._replayer = adapter(call.framework, Replayer)
        self._traits = traits or self._replayer.traits(call)
        if self._traits.skip and function is None:
            raise NoReference(self._traits.skip)
        self._call, self._got = call, got
        self._seen = as_autocast(call, self._traits)
        self._own = function is None
        self._function = function or self._replayer.resolve(call)
        self._eps = working_eps(call, got, self._traits)

    def decide(self, tolerances: Sequence[Tolerance | None]) -> Judgement:
        call, traits = self._call, self._traits
        if self._only_moves() and self._same_bits():
            return Judgement(0.0)
        pairs = self._pairs(self._replay(self._seen.mapped(widened)))
        stated = dict(enumerate(tolerances))
        criteria = [self._criterion(pair, stated.get(pair.position)) for pair in pairs]
        self._reconsider([criterion for criterion in criteria if isinstance(criterion, RoundedCriterion)])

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
        origins = (nonfinite_origin_in(call, criterion.pair) for criterion in criteria if criterion.nonfinite)
        losses = (
            precision_loss_in(call, pair, traits) or latent_loss_in(call, pair, traits)
            for pair in self._unbounded(pairs)
        )
        score = max((criterion.score for criterion in criteria), default=0.0)
        return Judgement(
            score,
            nonfinite=next(filter(None, origins), None),
            precision_loss=next(filter(None, losses), None),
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

    def _reconsider(self, criteria: list[RoundedCriterion]) -> None:
        """Gives the criteria that failed the benefit of the op's conditioning."""
        doubtful = [criterion for criterion in criteria if criterion.score > 1]
        if not doubtful or (self._traits.moves and not self._call.backward):
            return
        for results, ends_round in jittered_replays(self._seen, self._traits, self._eps, self._replay):
            for criterion in doubtful:
                criterion.learn(results)
            del results
            if ends_round:
                doubtful = [criterion for criterion in doubtful if not criterion.settle()]
                if not doubtful:
                    return

    def _unbounded(self, pairs: list[Pair]) -> list[Pair]:
        """`pairs`, with narrow integers expecting their true values instead of what those wrap to."""
        call, traits = self._call, self._traits
        if len(pairs) != 1 or pairs[0].got.dtype.kind not in "iu" or pairs[0].got.itemsize == 8:
            return pairs
        true = call.inputs[0] if traits.casts and call.inputs and not call.changes else None
        if traits.counts:
            try:
                true = pairs[0].counterpart(self._replay(call.mapped(lambda array: array.astype(np.float64))))
            except NoReference:
                return pairs
        return (
            [replace(pairs[0], expected=true)]
            if true is not None and true.shape == pairs[0].got.shape
            else pairs
        )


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
