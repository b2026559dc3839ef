"""Tells the records at which two traces diverge from those that only inherit a difference.

A difference begins at a pair of records whose results are further apart than their inputs and their
rounding explain. If an input was already too far apart for whatever made it, the blame moves there: to an op
that only one side has, or to a tensor that no op made, such as a weight.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from opscope.client.comparison.distance import Distance, distance, limits
from opscope.client.comparison.growth import FLOAT32_EPSILON, flips, growth, is_a, is_float
from opscope.client.comparison.side import Side, results_of
from opscope.client.comparison.upstream import Legacy, Upstream, merged
from opscope.hooks.record import FORWARD, Entry, Record

Status = Literal["agrees", "begins", "inherits", "amplifies", "unchecked"]

_SLACK = 4
"""How much rounding noise may grow in one op beyond its gain."""
_SLACK_FOR_ESTIMATES = 6
_SLACK_AFTER_DIVERGENCE = 20
VISIBLE = 0.1
"""An error above this is not called agreement, even if rounding explains it."""
_MASK = -9984
"""-10,000 in bfloat16. A mask this low hides the other elements' error from a norm."""


class Operand(NamedTuple):
    """A tensor that both records took or made."""

    position: int
    a: Entry
    b: Entry
    distance: Distance


class Stray(NamedTuple):
    """An input that differs more than what made it explains."""

    operand: Operand
    legacy: Legacy


@dataclass(slots=True)
class Pair:
    a: Record
    b: Record
    status: Status = "unchecked"
    result: Operand | None = None
    """The one that is furthest past its allowance, or else furthest apart."""
    excess: float = 0.0
    handed: float = 0.0
    """The error of the inputs."""
    strays: list[Stray] = field(default_factory=list)
    remark: str = ""
    """The origin that it inherits from, or why it is unchecked."""


class _Inputs(NamedTuple):
    legacy: Legacy
    shift: float
    """The largest difference of norms."""
    reindexed: bool
    """Whether indices or a mask differ, after which the results may differ by any amount."""
    strays: list[Stray]


class Walk:
    """Judges pairs of records in A's execution order."""

    def __init__(self, a: Side, b: Side, partners: dict[int, Record]) -> None:
        self._sides = a, b
        self._partners = partners
        self._upstreams = Upstream(a, partners), Upstream(b, (record.id for record in partners.values()))
        self._distances: dict[object, Distance | None] = {}
        self._calls: dict[int, _Inputs] = {}
        self._finished: list[tuple[int, Legacy]] = []
        self._so_far = Legacy()
        self._pristine = not (a.has_gaps or b.has_gaps)
        """Whether a tensor that no record made can only be the user's own data or weights."""

    def __iter__(self) -> Iterator[Pair]:
        for record in self._sides[0].records:
            self._pristine &= record.phase == FORWARD and record.step == 0
            if partner := self._partners.get(record.id):
                pair = Pair(record, partner)
                legacy = self._judge(pair)
                self._upstreams[0].legacies[record.id] = self._upstreams[1].legacies[partner.id] = legacy
                self._finished.append((record.id, legacy))
                self._so_far = merged([self._so_far, legacy._replace(unset=False)])
                yield pair

    def _judge(self, pair: Pair) -> Legacy:
        a, b = pair.a, pair.b
        inputs = self._inputs(pair)
        handed = inputs.legacy._replace(detour=None)
        pair.handed, pair.strays = handed.error, inputs.strays
        if bool(a.error) != bool(b.error):
            pair.status, pair.remark = ("inherits", handed.origin) if handed.origin else ("begins", "")
            return Legacy(math.inf, handed.origin or a.name)
        if a.phase == FORWARD and is_a(a, "unset"):
            pair.remark = "uninitialised"
            return Legacy(unset=True)
        results = self._results(a, b)
        if not results:
            pair.remark = (
                a.caveat or b.caveat or ("raised on both sides" if a.error else "nothing comparable")
            )
            return handed

        pair.excess, pair.result = max(
            ((self._excess(pair, inputs, result), result) for result in results),
            key=lambda judged: (judged[0] if judged[0] > 1 else 0, judged[1].distance.error),
        )
        error = pair.result.distance.error
        if pair.excess > 1 and handed.unset and not is_a(a, "random"):
            pair.result, pair.remark = None, "uninitialised"
            return handed
        if pair.excess > 1:
            pair.status = "begins"
            return Legacy(error, a.name)
        if handed.origin and error > self._rounding(pair.result):
            pair.status, pair.remark = "inherits", handed.origin
        else:
            pair.status = "amplifies" if error > VISIBLE else "agrees"
        hidden = any((result.a.min or 0) <= _MASK for result in results)
        if pair.status == "inherits" or (handed.origin and error) or hidden:
            return Legacy(max(error, handed.error), handed.origin)
        return Legacy(error)

    def _inputs(self, pair: Pair) -> _Inputs:
        """What the records were handed. A backward record is handed its call's tensors as well."""
        a, b = pair.a, pair.b
        call = self._calls.get(-1 if a.forward_id is None else a.forward_id)
        legacies, strays = [], []
        shift, reindexed = (call.shift, call.reindexed) if call else (0.0, False)
        if call:
            legacies += [call.legacy, self._upstreams[0].legacies[self._sides[0].call_of(a).id]]
        elif a.phase != FORWARD:
            legacies.append(self._so_far)
        # Ids count starts, so the records that ran inside this one have greater ids, and came just before.
        while self._finished and self._finished[-1][0] > a.id:
            legacies.append(self._finished.pop()[1]._replace(unset=False))

        own, others = (r.inputs if r.phase == FORWARD else r.grad_outputs for r in (a, b))
        operands = self._operands(own, others)
        for operand in operands:
            legacy, error = self._legacy(operand), operand.distance.error
            rounding = self._rounding(operand)
            is_sum = max(len(operand.a.producer_ids), len(operand.b.producer_ids)) > 1 and not legacy.detour
            slack = _SLACK_AFTER_DIVERGENCE if legacy.origin else _SLACK_FOR_ESTIMATES
            if error > slack * (legacy.error + rounding) and not (is_sum or legacy.unset):
                strays.append(Stray(operand, legacy))
                legacies.append(legacy)
            elif error <= rounding and legacy.unset:
                legacies.append(Legacy(error))
            elif not legacy.unset or is_a(a, "random"):
                unsure = legacy.origin or (operand.a.min or 0) <= _MASK
                legacies.append(
                    Legacy(max(error, legacy.error) if unsure else error, legacy.origin)
                    if error and not legacy.unset
                    else Legacy()
                )
                shift = max(shift, operand.distance.shift)
                reindexed |= error > 0 and not is_float(operand.a) and not legacy.unset
            else:
                legacies.append(Legacy(unset=True))
        paired = {id(entry) for operand in operands for entry in (operand.a, operand.b)}
        for upstream, entries in zip(self._upstreams, (own, others), strict=True):
            legacies += [upstream.of(entry) for entry in entries if entry and id(entry) not in paired]
        inputs = _Inputs(merged(legacies), shift, reindexed, strays)
        if a.differentiable:
            self._calls[a.id] = inputs
        return inputs

    def _legacy(self, operand: Operand) -> Legacy:
        legacy = merged([self._upstreams[0].of(operand.a), self._upstreams[1].of(operand.b)])
        if any(
            side.producers(entry) for side, entry in zip(self._sides, (operand.a, operand.b), strict=True)
        ):
            if not any(side.has_gaps for side in self._sides):
                return legacy
        elif self._pristine and (operand.a.requires_grad or not self._so_far.origin):
            return legacy
        # It may have come from any earlier tensor, by a way that was not recorded.
        return merged([legacy, self._so_far])

    def _operands(self, own: Sequence[Entry | None], others: Sequence[Entry | None]) -> list[Operand]:
        """Pairs inputs by position, unless another of the same shape is much nearer."""
        operands = []
        for position, entry in enumerate(own):
            if entry is None:
                continue
            best = None
            for other in [*others[position : position + 1], *others[:8]]:
                apart = other and other.shape == entry.shape and self._distance(entry, other)
                if other and apart and (not best or apart.error < best.distance.error / _SLACK):
                    best = Operand(position, entry, other, apart)
                if best and best.distance.error < VISIBLE:
                    break
            operands += [best] if best else []
        return operands

    def _results(self, a: Record, b: Record) -> list[Operand]:
        if a.caveat or b.caveat:
            return []
        own, others = results_of(a), results_of(b)
        # Frameworks differ in the extra outputs of an op, and in the order of its inputs.
        foreign = a.framework != b.framework
        if foreign and a.phase != FORWARD:
            return self._operands(own, others)
        return [
            Operand(position, entry, other, apart)
            for position, (entry, other) in enumerate(zip(own, others, strict=False))
            if entry and other and not (foreign and position) and (apart := self._distance(entry, other))
        ]

    def _distance(self, a: Entry, b: Entry) -> Distance | None:
        if not (a.content_id and b.content_id):
            return distance(a, b)
        key = a.content_id, a.shape, a.strides, b.content_id, b.shape, b.strides
        if key not in self._distances:
            self._distances[key] = distance(a, b)
        return self._distances[key]

    def _rounding(self, operand: Operand) -> float:
        """The error that storing the same tensor on both sides, and summarising it, may give."""
        summarising = 4 * FLOAT32_EPSILON * operand.distance.estimated
        return max(limits(operand.a.dtype)[0], limits(operand.b.dtype)[0]) + summarising

    def _excess(self, pair: Pair, inputs: _Inputs, result: Operand) -> float:
        """The result's error as a multiple of what its inputs and its rounding explain."""
        apart, handed = result.distance, inputs.legacy
        if not apart.error or inputs.reindexed or math.isinf(handed.error):
            return 0.0
        if apart.mismatch:
            return 0.0 if handed.origin and result.a.shape == result.b.shape else math.inf
        gain = rounding = stepping = 0.0
        call = self._calls.get(-1 if pair.a.forward_id is None else pair.a.forward_id, inputs)
        for side, record, entry in zip(self._sides, (pair.a, pair.b), (result.a, result.b), strict=True):
            gain, rounding = map(
                max, (gain, rounding), growth(record, side.call_of(record), result.position, entry)
            )
            stepping = max(stepping, flips(record, side.call_of(record), entry, call.legacy.error))
        rounding = max(rounding, self._rounding(result))
        if handed.origin:
            return apart.error / (gain * (_SLACK_AFTER_DIVERGENCE * handed.error + rounding) + stepping)
        slack = _SLACK_FOR_ESTIMATES if apart.estimated else _SLACK
        allowance = gain * (slack * handed.error + rounding) + stepping
        # Noise hardly moves the norm of a large tensor, so a wrong scale shows there long before.
        share = min(slack, 0.5 + 4 * slack / math.sqrt(math.prod(result.a.shape)))
        for_norm = gain * (3 * inputs.shift + share * handed.error + rounding) + stepping
        return max(apart.error / allowance, apart.shift / for_norm) if allowance else math.inf
