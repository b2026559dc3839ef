"""Follows differences along the flow of data, to say how far apart the inputs of two records may be."""

from __future__ import annotations

import math
from array import array
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from opscope.client.comparison.alignment import inverse
from opscope.client.comparison.error_model import (
    SLACK,
    SLACK_AFTER_DIVERGENCE,
    SLACK_FOR_ESTIMATES,
    is_float,
)
from opscope.client.comparison.index import NOWHERE
from opscope.client.comparison.inherited_error import InheritedError, Upstream, merged
from opscope.client.comparison.operands import Operand, Operands
from opscope.client.comparison.roles import read_by, traits
from opscope.client.comparison.side import Side
from opscope.hooks.ops.record import FORWARD, Record, TensorEntry

_MOST_DRIFT = 0.02
_MOST_INSIDE = 4096
"""Of the records inside a module's, so many of the last count."""


class Stray(NamedTuple):
    """An input that differs by more than whatever made it explains."""

    operand: Operand
    inherited: InheritedError


@dataclass(slots=True)
class Handed:
    """The difference that two records were handed. It leaves out their strays' own."""

    inherited: InheritedError = field(default_factory=InheritedError)
    shift: float = 0.0
    peak: float = 0.0
    """With `shift`, the largest among the inputs' distances."""
    call_error: float = 0.0
    """The error of the forward call's inputs alone."""
    reindexed: bool = False
    """Whether indices or a mask differ, after which the results may differ by any amount."""
    swapped: bool = False
    """Whether the forward calls took their two tensors in opposite orders, as `x * y` and `y * x` do."""
    strays: tuple[Stray, ...] = ()


class Lineage:
    """Call `handed` and then `leave` for each pair of records, in A's execution order."""

    def __init__(self, a: Side, b: Side, partners: array[int], operands: Operands) -> None:
        self._operands = operands
        self._a, self._b = Upstream(a, partners), Upstream(b, inverse(partners, len(b)))
        self._has_gaps = a.has_gaps or b.has_gaps
        self._coarsest = SLACK * max(a.index.coarsest_epsilon, b.index.coarsest_epsilon)
        """The error to expect of a forward pass that was not recorded."""
        self._calls: dict[int, Handed] = {}
        """By position, those whose backward records are still to come."""
        self._finished: deque[tuple[int, InheritedError]] = deque(maxlen=_MOST_INSIDE)
        self._so_far = InheritedError()
        self._in_first_pass = True

    def handed(self, position: int, a: Record, b: Record) -> Handed:
        """`position` is that of `a`."""
        self._in_first_pass &= a.phase == FORWARD and a.step == 0
        handed, errors = Handed(), []
        forward = self._a.side.position(a.forward_id)
        if call := self._calls.get(forward):
            if position >= max(self._a.side.backwards(forward), default=NOWHERE):
                del self._calls[forward]
            handed = Handed(
                InheritedError(), call.shift, call.peak, call.call_error, call.reindexed, call.swapped
            )
            errors += [call.inherited, self._a.at([forward])]
        elif a.phase != FORWARD:
            errors.append(merged([self._so_far, InheritedError(self._coarsest)]))
            handed.call_error = errors[0].error
        if a.step and (a.kind == "module" or (a.phase != FORWARD and not call)):  # Its weights are unseen.
            errors.append(self._unrecorded(0.0))
        # Ids count starts, so the records that ran inside this one have greater ids, and came just before.
        while self._finished and self._finished[-1][0] > a.id:
            errors.append(self._finished.pop()[1])

        own, others = read_by(a), read_by(b)
        operands = self._operands.nearest(own, others)
        errors += [self._admit(operand, handed) for operand in operands]
        paired = {id(entry) for operand in operands for entry in (operand.a, operand.b)}
        for upstream, entries in ((self._a, own), (self._b, others)):
            errors += [upstream.of(entry) for entry in entries if entry and id(entry) not in paired]
        handed.inherited = merged(errors)._replace(detour=None)
        if a.phase == FORWARD:
            handed.call_error = handed.inherited.error
            handed.swapped = len(own) == 2 and [operand.b for operand in operands] == [*others][::-1]
            if a.differentiable:
                self._calls[position] = handed
        return handed

    def leave(self, positions: tuple[int, int], a: Record, inherited: InheritedError) -> None:
        self._a.handed_on[positions[0]] = self._b.handed_on[positions[1]] = inherited
        # Weights that were only just drawn count once an op uses them.
        if not inherited.unset and not (a.changed and traits(a).random):
            self._finished.append((a.id, inherited))
            self._so_far = merged([self._so_far, inherited])

    def _admit(self, operand: Operand, handed: Handed) -> InheritedError:
        """What one input adds to `handed`: its measured error, if what made it explains that."""
        inherited, apart = self._expected(operand), operand.distance
        if inherited.unset:
            return InheritedError(unset=apart.error > operand.rounding)
        slack = SLACK_AFTER_DIVERGENCE if inherited.origin else SLACK_FOR_ESTIMATES
        allowed = slack * (inherited.error + operand.rounding)
        if apart.error > allowed and apart.error > allowed * self._gain_of_sum(operand, inherited):
            handed.strays += (Stray(operand, inherited),)
            return inherited
        handed.shift, handed.peak = max(handed.shift, apart.shift), max(handed.peak, apart.peak)
        handed.reindexed |= apart.error > 0 and not is_float(operand.a)
        if operand.masked or (inherited.origin and apart.error):
            return InheritedError(max(apart.error, inherited.error), inherited.origin)
        return InheritedError(apart.error)

    def _gain_of_sum(self, operand: Operand, inherited: InheritedError) -> float:
        """A gradient that is a sum keeps the absolute errors of its shares, however much they cancel."""
        gain = 1.0
        for side, entry in ((self._a.side, operand.a), (self._b.side, operand.b)):
            if (count := len(entry.producer_ids)) < 2:
                continue
            if not entry.norm or (self._has_gaps and not inherited.detour):
                return math.inf
            shares = sum(_largest_share(maker, entry) for maker in side.producers(entry))
            gain = max(gain, math.sqrt(count), shares / entry.norm)
        return gain

    def _expected(self, operand: Operand) -> InheritedError:
        inherited = merged([self._a.of(operand.a), self._b.of(operand.b)])
        is_made = self._a.side.makers(operand.a) or self._b.side.makers(operand.b)
        is_users_own = self._in_first_pass and (operand.a.requires_grad or not self._so_far.origin)
        if (is_made or is_users_own) and not self._has_gaps:
            return inherited
        return merged([inherited, self._unrecorded(operand.rounding)])

    def _unrecorded(self, rounding: float) -> InheritedError:
        """For a tensor that may have come from any earlier one, by a way that was not recorded."""
        error = max(self._so_far.error, rounding)
        if not self._in_first_pass:
            # Gradients through a ReLU, and an optimizer's updates, grow noise to about its square root.
            error = max(error, min(math.sqrt(error), _MOST_DRIFT))
        return InheritedError(error, self._so_far.origin)


def _largest_share(maker: Record, total: TensorEntry) -> float:
    """The most that the norm of `maker`'s share of `total` can be."""
    gradients = [entry for entry in maker.grad_inputs if entry]
    alike = [entry for entry in gradients if entry.shape == total.shape]
    return max((entry.norm or 0.0 for entry in alike or gradients), default=0.0)
