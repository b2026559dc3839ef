"""Makes one judgement of those on a call's blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from opscope.hooks.auditing.diagnostics.latent_loss import may_be_latent
from opscope.hooks.auditing.diagnostics.nonfinite_origin import is_overflow
from opscope.hooks.auditing.diagnostics.precision_loss import RULES_OF_ANY_PART
from opscope.hooks.auditing.judgement import Fault, Judgement
from opscope.hooks.ops.blocks import Block
from opscope.hooks.ops.call import OpCall, Results

_BEYOND_DOUBT = 2
"""A block's allowance is a little tighter than the whole's, but not by this factor."""


def is_beyond_doubt(judgement: Judgement) -> bool:
    """Whether a block is so wrong that the whole call must be."""
    return (judgement.score or 0) > _BEYOND_DOUBT


def placed(judgement: Judgement, block: Block, call: OpCall, whole: Results) -> Judgement:
    """With what it found set in the whole `call`. A block's evidence would not fit that, so it goes."""
    if (loss := judgement.precision_loss) and loss.latent and not may_be_latent(call, whole.outputs[0]):
        judgement = replace(judgement, precision_loss=None)
    fault, precision_loss, nonfinite = (
        found and _placed(found, block, whole)
        for found in (judgement.fault, judgement.precision_loss, judgement.nonfinite)
    )
    return replace(judgement, fault=fault, precision_loss=precision_loss, nonfinite=nonfinite)


def combined(judgements: Sequence[Judgement]) -> Judgement:
    """For blocks that have all passed."""
    losses = [each.precision_loss for each in judgements if each.precision_loss]
    if len(losses) <= len(judgements) / 2:
        losses = [loss for loss in losses if loss.rule in RULES_OF_ANY_PART]
    nonfinite = [each.nonfinite for each in judgements if each.nonfinite]
    return Judgement(
        max((each.score or 0.0 for each in judgements), default=0.0),
        precision_loss=next(iter(losses), None),
        nonfinite=max(nonfinite, key=_precedence, default=None),
        notes=tuple(dict.fromkeys(note for each in judgements for note in each.notes)),
    )


def _placed(fault: Fault, block: Block, whole: Results) -> Fault:
    if (worst := fault.worst) is None:
        return replace(fault, message=f"{fault.message}, in one block of it", evidence=None)
    tensor = whole.changed[worst.position] if worst.role == "changed" else whole.outputs[worst.position]
    assert tensor is not None
    spans = block.index(tensor.shape, None if worst.role == "output" else worst.position)
    index = tuple(span.start + inside for span, inside in zip(spans, worst.index, strict=True))
    where = ", ".join(f"{span.start}:{span.stop}" for span in spans)
    message = f"in the block [{where}], {fault.message}"
    return replace(fault, message=message, worst=replace(worst, index=index), evidence=None)


def _precedence(fault: Fault) -> tuple[bool, bool]:
    """As within one block: an overflow comes before a NaN, and a NaN before an Inf."""
    assert fault.worst
    return is_overflow(fault.worst), math.isnan(fault.worst.got)
