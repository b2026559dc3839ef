"""Tells the records at which two traces diverge from those that only inherit a difference.

A difference begins at a pair of records whose results are further apart than what they were handed and their
own rounding explain.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass

from opscope.client.comparison.alignment import loose_ends
from opscope.client.comparison.error_model import (
    SLACK,
    SLACK_AFTER_DIVERGENCE,
    SLACK_FOR_ESTIMATES,
    flips,
    growth,
    is_uninitialised,
)
from opscope.client.comparison.index import NOWHERE
from opscope.client.comparison.inherited_error import InheritedError
from opscope.client.comparison.lineage import Handed, Lineage
from opscope.client.comparison.operands import VISIBLE, Operand, Operands
from opscope.client.comparison.result import Status
from opscope.client.comparison.side import Side
from opscope.hooks.ops.record import FORWARD, Record
from opscope.hooks.ops.traits import UNINITIALISED

_GAIN_OF_NOISE = 100
"""A result that has cancelled further than this may be mostly rounding."""


@dataclass(slots=True)
class Pair:
    a: Record
    b: Record
    handed: Handed
    rounding: float = 0.0
    """Of the many ops that one of the records stands for, if it does."""
    status: Status = "unchecked"
    result: Operand | None = None
    """The one that is furthest past its allowance, or else furthest apart."""
    remark: str = ""
    """The origin that it inherits from, or why it is unchecked."""


def judged_pairs(a: Side, b: Side, partners: array[int]) -> Iterator[Pair]:
    """In A's execution order."""
    operands = Operands()
    lineage = Lineage(a, b, partners, operands)
    begun: set[int] = set()

    def judged(own: int, other: int) -> Pair:
        record, partner = a[own], b[other]
        rounding = a.rounding_of_fused.get(own) or b.rounding_of_fused.get(other, 0.0)
        pair = Pair(record, partner, lineage.handed(own, record, partner), rounding)
        if own in a.buffer_views:
            pair.remark = UNINITIALISED
            lineage.leave((own, other), record, InheritedError(unset=True))
            return pair
        calls = a.call_of(record), b.call_of(partner)
        results = operands.results(record, partner, pair.handed.swapped)
        inherited = _judge(pair, calls, results)
        if pair.status == "begins" and record.forward_id in begun:  # It is one fault with its forward's.
            pair.status, pair.remark = "inherits", calls[0].name
            inherited = inherited._replace(origin=pair.remark)
        elif pair.status == "begins":
            begun.add(record.id)
        if rounding and record.phase != FORWARD:  # Some of its gradients were not measured.
            inherited = inherited._replace(error=max(inherited.error, rounding / SLACK))
        lineage.leave((own, other), record, inherited)
        return pair

    yield from (judged(own, partners[own]) for own in a.positions() if partners[own] != NOWHERE)
    if (ends := loose_ends(a, b, partners)) and (pair := judged(*ends)).status == "begins":
        yield pair


def _judge(pair: Pair, calls: tuple[Record, Record], results: list[Operand]) -> InheritedError:
    """Fills in `pair`, and gives what it hands on."""
    a, b, handed = pair.a, pair.b, pair.handed.inherited
    if bool(a.error) != bool(b.error):
        pair.status, pair.remark = "inherits" if handed.origin else "begins", handed.origin
        return InheritedError(math.inf, handed.origin or a.name)
    if is_uninitialised(a):
        pair.remark = UNINITIALISED
        return InheritedError(unset=True)
    if a.caveat or b.caveat or not results:
        pair.remark = a.caveat or b.caveat or ("raised on both sides" if a.error else "no comparable result")
        return handed

    excess, result = max(
        ((_excess(pair, calls, each), each) for each in results), key=lambda judged: judged[0]
    )
    if excess > 1 and handed.unset:
        pair.remark = UNINITIALISED
        return handed
    if excess > 1:
        pair.status, pair.result = "begins", result
        return InheritedError(result.distance.error, a.name)

    pair.result = result = max(results, key=lambda each: each.distance.error)
    error = result.distance.error
    if handed.origin and error > result.rounding:
        pair.status, pair.remark = "inherits", handed.origin
    else:
        pair.status = "amplifies" if error > VISIBLE else "agrees"
    if (handed.origin and error) or any(each.masked for each in results):
        return InheritedError(max(error, handed.error), handed.origin)
    return InheritedError(error)


def _excess(pair: Pair, calls: tuple[Record, Record], result: Operand) -> float:
    """The result's error as a multiple of what its inputs and its rounding explain."""
    apart, handed, noise = result.distance, pair.handed, pair.handed.inherited.error
    if not apart.error or handed.reindexed or math.isinf(noise):
        return 0.0
    if apart.mismatch:
        return 0.0 if handed.inherited.origin and result.a.shape == result.b.shape else math.inf
    if handed.inherited.origin and apart.error <= SLACK_AFTER_DIVERGENCE * noise:
        return 0.0  # No gain is below 1, and working it out is most of a comparison's time.
    sides = (pair.a, calls[0], result.a), (pair.b, calls[1], result.b)
    growths = [growth(record, call, result.position, entry) for record, call, entry in sides]
    gain = max(each.gain for each in growths)
    pole = max(each.pole for each in growths)
    rounding = max(result.rounding, pair.rounding, *(each.rounding for each in growths))
    flipped = max(flips(*side, handed.call_error) for side in sides)

    def against(error: float, explained: float, own: float = rounding) -> float:
        allowed = (explained * pole + own) * gain + flipped if explained or own else flipped
        return error / allowed if allowed else math.inf

    if handed.inherited.origin:
        return against(apart.error, SLACK_AFTER_DIVERGENCE * noise)
    slack = SLACK_FOR_ESTIMATES if apart.estimated else SLACK
    # Noise hardly moves the norm of a large tensor, so a wrong scale shows there long before.
    moved = noise * min(slack, 0.5 + 4 * slack / math.sqrt(math.prod(result.a.shape)))
    # And the op's own rounding does not scale all its elements alike, unless that is all there is to them.
    is_rescaled = gain < _GAIN_OF_NOISE and _is_rescaled(result)
    return max(
        against(apart.error, slack * noise),
        against(
            apart.shift, 3 * handed.shift + moved, rounding * min(1, 3 / gain) if is_rescaled else rounding
        ),
        # And a few wrong elements show in the largest difference.
        0.0 if flipped else against(apart.peak / 2, SLACK * max(handed.peak, noise)),
    )


def _is_rescaled(result: Operand) -> bool:
    """Whether B is A times a number, in many elements."""
    apart, entry = result.distance, result.a
    is_spread = 3 * max(abs(entry.min or 0), abs(entry.max or 0)) < (entry.norm or 0)
    return is_spread and apart.cosine is not None and 1 - apart.cosine < apart.shift**2 / 8
