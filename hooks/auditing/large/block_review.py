"""Judges a large call block by block, so that its float64 copies take little memory.

Blocks that pass clear the call. If one has something to report, the call is judged again at once, which gives
the finding its exact counts and its repro. Only a call that is too large for that is reported by its block.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opscope.hooks.auditing.accuracy.op_class import OpClass, class_of, refined
from opscope.hooks.auditing.accuracy.tolerance import Tolerance
from opscope.hooks.auditing.judge import judge
from opscope.hooks.auditing.judgement import Judgement, Manner
from opscope.hooks.auditing.large.combining import combined, is_beyond_doubt, placed
from opscope.hooks.auditing.large.screening import screened
from opscope.hooks.auditing.opinions.replayed import replay_wide
from opscope.hooks.auditing.opinions.review import Review
from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.frameworks.replayer import Replayer
from opscope.hooks.ops.blocks import Axes, Block, largest_size
from opscope.hooks.ops.call import OpCall, Results
from opscope.hooks.ops.traits import Traits
from opscope.hooks.vendors.deviation import Deviation

BLOCK = 1 << 20
"""Elements. In much smaller blocks, the Python that a call costs would outweigh its arithmetic."""
LARGEST_AT_ONCE = 1 << 24
"""The evidence of a larger call would be too large to send."""

_SMALL = 1 << 16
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
        return largest_size(self.call, self.got)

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
        if self.is_huge and is_beyond_doubt(judgement):
            return placed(judgement, block, self.call, self.got)
        # The review is new, because a second opinion that other blocks have passed is due again.
        return Review().judge(self.call, self.got, None, (), self.traits, self.deviations)


class BlockReview:
    """Serves one audit."""

    def __init__(self) -> None:
        self._review = Review()

    @np.errstate(all="ignore")
    def judge(
        self,
        call: OpCall,
        got: Results,
        function: Callable[..., Any] | None,
        tolerances: Sequence[Tolerance | None],
        traits: Traits | None,
        deviations: Sequence[Deviation],
        manner: Manner,
    ) -> Judgement:
        """As `Review.judge`. The axes of a user's `function` are unknown, so it is replayed at once."""
        if function or any(tolerances):
            return self._review.judge(call, got, function, tolerances, traits, deviations)
        replayer = adapter(call.framework, Replayer)
        traits = traits or replayer.traits(call)
        whole = _Case(call, got, traits, deviations)
        if manner is Manner.AT_ONCE and not whole.is_huge:
            return self._review.judge(call, got, None, (), traits, deviations)
        axes = replayer.axes(call) if whole.size > _SMALL and call.builtin else None
        if axes is None or not axes.fit(call, got):
            return self._with_opinion(whole, whole.size, manner, whole.screened())
        if axes.summed and not call.backward:
            return self._with_opinion(whole, whole.size, manner, whole.as_sum_of_blocks(axes))
        by_blocks = self._by_blocks(whole, axes, manner)
        return by_blocks or self._with_opinion(whole, whole.size * axes.work, manner, whole.screened())

    def _by_blocks(self, whole: _Case, axes: Axes, manner: Manner) -> Judgement | None:
        """None if the call is to be judged at once."""
        if not (divisions := axes.cut(whole.call, whole.got, whole.block_size)):
            return None
        # A few values show whether a linear op's formula is right. A quick audit takes them to for any op.
        few_suffice = whole.is_linear or manner is Manner.QUICKLY
        smallest = axes.cut(whole.call, whole.got, _FOR_A_FORMULA) if few_suffice else []
        for division in smallest:
            opinion = self._with_opinion(whole.part(division[0]), division.size, manner, Judgement(0.0))
            if opinion.fault:
                return whole.after_failure(opinion, division[0])
        judgements = []
        for division in divisions:
            for block in division:
                part = whole.part(block)
                judgement = part.screened()
                if not smallest:
                    judgement = self._with_opinion(part, division.size, manner, judgement)
                if judgement.fault or judgement.score is None:
                    return whole.after_failure(judgement, block)
                judgements.append(placed(judgement, block, whole.call, whole.got))
        if not whole.is_huge and any(judgement.precision_loss for judgement in judgements):
            return None
        return combined(judgements)

    def _with_opinion(self, case: _Case, size: float, manner: Manner, first: Judgement) -> Judgement:
        """A factorization has no verdict without its second opinion, so it gets one at any size."""
        largest = _LARGEST_FOR_A_QUICK_OPINION if manner is Manner.QUICKLY else _LARGEST_FOR_AN_OPINION
        if size > largest and not case.traits.loose:
            return first
        return self._review.with_second_opinion(case.call, case.got, case.traits, case.deviations, first)
