"""Has a few blocks of a call judged in place of all of it. Only those are sent to the reference process."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from opscope.hooks.auditing.judgement import Judgement, Manner
from opscope.hooks.auditing.large.combining import combined, is_beyond_doubt, placed
from opscope.hooks.auditing.quick.schedule import Extent
from opscope.hooks.auditing.reference.process import REFERENCE
from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.frameworks.replayer import Replayer
from opscope.hooks.ops.blocks import Block, Division, largest_size
from opscope.hooks.ops.call import OpCall, Results
from opscope.hooks.ops.traits import Traits

SAMPLED_BLOCK = 1 << 16
LARGE = 1 << 23
"""A call that computes more elements than this is sampled even if it is the first of its kind."""
_BETWEEN_THE_ENDS = 2


class Sampler:
    def __init__(self) -> None:
        self._generator = np.random.default_rng(0)

    def judge(
        self,
        call: OpCall,
        got: Results,
        function: Callable[..., Any] | None,
        *,
        traits: Traits,
        extent: Extent,
        is_suspect: bool,
    ) -> Judgement:
        """If a block has anything to report, all of the call is judged, unless that only repeats a fault."""
        divisions = [] if function else _divisions(call, got, extent)
        judgements = []
        for block in (block for division in divisions for block in self._sample(division, extent)):
            judgement = REFERENCE.judge(
                block.call(call), block.results(got), traits=traits, manner=Manner.QUICKLY
            )
            judgement = placed(judgement, block, call, got)
            if is_suspect and is_beyond_doubt(judgement):
                return judgement
            if judgement.fault or judgement.precision_loss or judgement.score is None:
                return REFERENCE.judge(call, got, traits=traits, manner=Manner.IN_BLOCKS)
            judgements.append(judgement)
        if not judgements:
            return REFERENCE.judge(call, got, function, traits=traits, manner=Manner.QUICKLY)
        return replace(combined(judgements), share=len(judgements) / sum(map(len, divisions)))

    def _sample(self, division: Division, extent: Extent) -> Iterator[Block]:
        """Kernels fail most often at the ends of a tensor, so a first call's sample has those."""
        last = len(division) - 1
        if extent is Extent.ONE_BLOCK:
            numbers = {int(self._generator.integers(last + 1))}
        else:
            between = self._generator.integers(last + 1, size=min(_BETWEEN_THE_ENDS, last // 8))
            numbers = {0, last, *map(int, between)}
        return (division[number] for number in sorted(numbers))


def _divisions(call: OpCall, got: Results, extent: Extent) -> list[Division]:
    """Empty if all of the call is to be judged."""
    size = largest_size(call, got)
    axes = adapter(call.framework, Replayer).axes(call) if size > SAMPLED_BLOCK and call.builtin else None
    if (
        axes is None
        or not axes.fit(call, got)
        or (extent is Extent.UNLESS_LARGE and size * axes.work <= LARGE)
    ):
        return []
    return axes.cut(call, got, SAMPLED_BLOCK)
