"""Judges a large call block by block, so that its float64 copies take little memory.

Blocks that pass clear the call. If one has something to report, the call is judged again at once, which gives
the finding its exact counts and its repro. Only a call that is too large for that is reported by its block.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opscope.hooks.auditing.accuracy.op_class import OpClass, class_of, refined
from opscope.hooks.auditing.accuracy.tolerance import Tolerance
from opscope.hooks.auditing.diagnostics.latent_loss import may_be_latent
from opscope.hooks.auditing.judge import judge
from opscope.hooks.auditing.judgement import Extent, Judgement
from opscope.hooks.auditing.large.combining import combined, placed
from opscope.hooks.auditing.large.screening import screened
from opscope.hooks.auditing.opinions.replayed import replay_wide
from opscope.hooks.auditing.opinions.review import Review
from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.frameworks.replayer import Replayer
from opscope.hooks.ops.blocks import Axes, Block, Division
from opscope.hooks.ops.call import OpCall, Results
from opscope.hooks.ops.traits import Traits
from opscope.hooks.vendors.deviation import Deviation

BLOCK = 1 << 20
"""Elements. In much smaller blocks, the Python that a call costs would outweigh its arithmetic."""
SAMPLED_BLOCK = 1 << 16
LARGE = 1 << 23
"""A quick audit samples a call of more elements than this, even if it is the first of its kind."""
LARGEST_AT_ONCE = 1 << 24
"""The evidence of a larger call would be too large to send."""

_SAMPLED_BLOCKS = 4
_BEYOND_DOUBT = 2
"""A block's allowance is a little tighter than the whole's, but not by this factor."""
_FOR_A_FORMULA = 1 << 14
_LARGEST_FOR_AN_OPINION = 1 << 26
"""Attention's definition holds all of its scores in memory, and a block cannot be less than a head."""
_LARGEST_FOR_A_QUICK_OPINION = 1 << 17


@dataclass(frozen=True, slots=True)
class _Case:
    """A call, or a block of one, with all that judging it takes."""

    call: OpCall
    got: Results
    traits: Traits
    deviations: Sequence[Deviation]

    @property
    def size(self) -> int:
        arrays = (*self.call.inputs, *self.got.outputs)
        return max((array.size for array in arrays if array is not None), default=0)

    @property
    def is_huge(self) -> bool:
        return self.size > LARGEST_AT_ONCE

    @property
    def is_linear(self) -> bool:
        """Whether it is a backward pass that does the same whatever the values are."""
        return self.call.backward and (
            self.traits.multilinear or (self.traits.moves and not self.traits.jump)
        )

    @property
    def block_size(self) -> int:
        """The replays that measure a composite's sensitivity take twice the memory."""
        is_composite = class_of(self.call, refined(self.call, self.traits)) is OpClass.COMPOSITE
        return BLOCK // 2 if is_composite else BLOCK

    def divisions(self, axes: Axes, limit: int) -> list[Division]:
        gradients = [each is not None for each in self.got.outputs]
        return axes.divisions(limit, gradients if self.call.backward else None)

    def part(self, block: Block) -> _Case:
        return replace(self, call=block.call(self.call), got=block.results(self.got))

    def screened(self) -> Judgement:
        return screened(self.call, self.got, self.traits, self.deviations)

    def as_sum_of_blocks(self, axes: Axes) -> Judgement:
        """For a forward call that sums its rows. The replay is made in blocks, and compared at once."""
        assert axes.summed
        (template, share), function = axes.summed, adapter(self.call.framework, Replayer).resolve(self.call)
        [rows] = axes.divisions(self.block_size, [True])
        parts = [replay_wide(function, replace(block.call(self.call), template=template)) for block in rows]
        expected = Results([np.asarray(share * np.sum([part.outputs for part in parts]))])
        return judge(self.call, self.got, None, (), self.traits, self.deviations, expected)

    def after_failure(self, judgement: Judgement, block: Block) -> Judgement:
        """The word on the whole, once a block has not passed."""
        if self.is_huge and (judgement.score or 0) > _BEYOND_DOUBT:
            return self.placed(judgement, block)
        # The review is new, because a second opinion that other blocks have passed is due again.
        return Review().judge(self.call, self.got, None, (), self.traits, self.deviations)

    def placed(self, judgement: Judgement, block: Block) -> Judgement:
        """A block's judgement as the whole's."""
        loss = judgement.precision_loss
        if loss and loss.latent and not may_be_latent(self.call, self.got.outputs[0]):
            judgement = replace(judgement, precision_loss=None)
        return placed(judgement, block, self.got)


class BlockReview:
    """Serves one audit."""

    def __init__(self) -> None:
        self._review = Review()
        self._generator = np.random.default_rng(0)

    @np.errstate(all="ignore")
    def judge(
        self,
        call: OpCall,
        got: Results,
        function: Callable[..., Any] | None,
        tolerances: Sequence[Tolerance | None],
        traits: Traits | None,
        deviations: Sequence[Deviation],
        extent: Extent,
    ) -> Judgement:
        """As `Review.judge`. The axes of a user's `function` are unknown, so it is replayed at once."""
        if function or any(tolerances):
            return self._review.judge(call, got, function, tolerances, traits, deviations)
        replayer = adapter(call.framework, Replayer)
        traits = traits or replayer.traits(call)
        whole = _Case(call, got, traits, deviations)
        if extent is Extent.AT_ONCE and not whole.is_huge:
            return self._review.judge(call, got, None, (), traits, deviations)
        axes = replayer.axes(call) if whole.size > SAMPLED_BLOCK and call.builtin else None
        if axes is None or not axes.fit(call, got):
            return self._with_opinion(whole, whole.size, extent, whole.screened())
        if axes.summed and not call.backward:
            return self._with_opinion(whole, whole.size, extent, whole.as_sum_of_blocks(axes))
        by_blocks = self._by_blocks(whole, axes, extent)
        return by_blocks or self._with_opinion(whole, whole.size * axes.work, extent, whole.screened())

    def _by_blocks(self, whole: _Case, axes: Axes, extent: Extent) -> Judgement | None:
        """None if the call is to be judged at once."""
        is_large = whole.size * axes.work > LARGE
        is_sampled = extent is Extent.ONE_BLOCK or (extent is Extent.UNLESS_LARGE and is_large)
        limit = SAMPLED_BLOCK if is_sampled else whole.block_size
        divisions = whole.divisions(axes, limit)
        if any(len(division) == 1 and division.size > limit for division in divisions):
            return None
        formula_is_right = self._formula_is_right(whole, axes, extent)
        judgements = []
        for division in divisions:
            for block in self._sample(division, extent) if is_sampled else division:
                part = whole.part(block)
                judgement = part.screened()
                if not formula_is_right:
                    judgement = self._with_opinion(part, division.size, Extent.ALL, judgement)
                if judgement.fault or judgement.score is None:
                    return whole.after_failure(judgement, block)
                judgements.append(whole.placed(judgement, block))
        if not whole.is_huge and any(judgement.precision_loss for judgement in judgements):
            return None
        return replace(combined(judgements), share=len(judgements) / sum(map(len, divisions)))

    def _formula_is_right(self, whole: _Case, axes: Axes, extent: Extent) -> bool:
        """A few values show that for a linear op, and a quick audit takes them to show it for any."""
        if extent is Extent.ONE_BLOCK:
            return True
        return (whole.is_linear or extent is Extent.UNLESS_LARGE) and not any(
            self._with_opinion(whole.part(division[0]), division.size, extent, Judgement(0.0)).fault
            for division in whole.divisions(axes, _FOR_A_FORMULA)
        )

    def _with_opinion(self, case: _Case, size: float, extent: Extent, first: Judgement) -> Judgement:
        """A factorization has no verdict without its second opinion, so it gets one at any size."""
        is_quick = extent in (Extent.ONE_BLOCK, Extent.UNLESS_LARGE)
        if (
            size > (_LARGEST_FOR_A_QUICK_OPINION if is_quick else _LARGEST_FOR_AN_OPINION)
            and not case.traits.loose
        ):
            return first
        return self._review.with_second_opinion(case.call, case.got, case.traits, case.deviations, first)

    def _sample(self, division: Division, extent: Extent) -> Iterator[Block]:
        """Kernels fail most often at the ends of a tensor, so a first call's sample has those."""
        last = len(division) - 1
        if extent is Extent.ONE_BLOCK:
            numbers = {int(self._generator.integers(last + 1))}
        else:
            between = self._generator.integers(last + 1, size=min(_SAMPLED_BLOCKS - 2, last // 8))
            numbers = {0, last, *map(int, between)}
        return (division[number] for number in sorted(numbers))
