"""Follows each NaN and Inf from the op that made it, to learn whether it does harm.

- An op gives birth to one if none that went in explains it. A mask that the program asked for is no birth.
- Ops that pass it on are victims.
- It is harmless if all that take it leave it behind on purpose, as `where` does, or give what they would
  for a very large number, as `softmax` does.
- It is harmful if it turns into a wrong finite value, or if it lasts: in a gradient, a loss or the result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from opscope.hooks.auditing.accuracy.precision import limits_of
from opscope.hooks.auditing.diagnostics.nonfinite_origin import is_overflow
from opscope.hooks.auditing.findings_log import FindingsLog
from opscope.hooks.auditing.results import Finding, Verdict
from opscope.hooks.ops.arguments import leaves
from opscope.hooks.ops.call import Array
from opscope.hooks.ops.record import BACKWARD, Record, TensorEntry
from opscope.hooks.ops.traits import UNINITIALISED, Traits, plain_name

_REMEMBERED = 20_000
"""How many of the latest records with a NaN or Inf are known by id."""


@dataclass(eq=False, slots=True)
class Birth:
    """The births at one line of the program."""

    number: int
    finding: Finding | None = None
    """None if the op is reported already, as a faulty kernel."""
    overflow: bool = False
    is_mask: bool = False
    """A mask's very low value has overflowed to -inf."""
    explodes: bool = False
    harm: str = ""
    carriers: set[int] = field(default_factory=set)
    """The records that gave it out, and whose results no op has taken yet."""
    looks: set[tuple[tuple[int, ...], int]] = field(default_factory=set)
    """The shape of each tensor that has held it, with how many of its elements did."""
    shown: bool = False

    @property
    def stands(self) -> bool:
        return self.finding is not None and bool(self.harm or self.carriers)


@dataclass(frozen=True, slots=True)
class Taint:
    """What is known of the NaNs and Infs in some tensors."""

    births: frozenset[Birth] = frozenset()
    nan: bool = False
    inf: bool = False

    def __or__(self, other: Taint) -> Taint:
        return Taint(self.births | other.births, self.nan or other.nan, self.inf or other.inf)


class Nonfinite:
    def __init__(self, log: FindingsLog) -> None:
        self._log = log
        self._by_line: dict[tuple[str, str, int], Birth] = {}
        self._by_record: dict[int, frozenset[Birth]] = {}

    def taint_of(self, entries: Iterable[TensorEntry | None]) -> Taint:
        taint = Taint()
        for entry in _nonfinite(entries):
            known = [self._by_record[id] for id in entry.producer_ids if id in self._by_record]
            # A write through an alias hides the producer. The births still at large are then the likeliest.
            at_large = frozenset(birth for birth in self._by_line.values() if birth.carriers)
            births = frozenset[Birth]().union(*known) if known else at_large
            taint |= Taint(births, bool(entry.nan_count), bool(entry.inf_count))
        return taint

    def follow(
        self,
        record: Record,
        traits: Traits,
        saved: Taint,
        verdict: Verdict,
        describe: Callable[[], Finding | None],
    ) -> None:
        """`saved` is the taint of a backward record's forward inputs. `describe` is called for a birth."""
        taken = _nonfinite(record.grad_outputs if record.phase == BACKWARD else record.inputs)
        given = _nonfinite((*record.outputs, *record.changed.values(), *record.grad_inputs))
        taint = self.taint_of(taken)
        if traits.unscales:
            self._excuse_scaled_gradients()
        if not traits.inspects:
            for birth in taint.births:
                birth.carriers.difference_update(id for entry in taken for id in entry.producer_ids)
        if given:
            births = self._sources(record, traits, taint | saved, given)
            if births is None:
                births = frozenset([self._born(record, traits, verdict, describe)])
            self._carry(record, births, given)
        elif record.phase != BACKWARD and not traits.inspects:
            for birth in taint.births:
                birth.harm = birth.harm or _harm(birth, record, traits, taint)
        if taken or given or traits.unscales:
            self._publish()

    def disown(self, record: Record) -> None:
        """Whatever NaN or Inf the record gave is accounted for, and so are its victims."""
        if given := _nonfinite((*record.outputs, *record.changed.values(), *record.grad_inputs)):
            self._carry(record, frozenset([Birth(-1)]), given)

    def finish(self, returned: Callable[[], Iterable[Array]]) -> None:
        """`returned` gives the tensors that the target returned."""
        suspects = [birth for birth in self._by_line.values() if birth.finding]
        if not all(birth.stands for birth in suspects):
            looks = {
                (a.shape, int(np.count_nonzero(~np.isfinite(a)))) for a in returned() if limits_of(a.dtype)
            }
            for birth in suspects:
                birth.harm = birth.harm or "it reaches the result" * bool(birth.looks & looks)
        for birth in suspects:
            if birth.stands and birth.finding:
                harm = birth.harm or "nothing after it makes the values finite again"
                self._log.report(
                    birth.number, replace(birth.finding, message=f"{birth.finding.message}; {harm}")
                )

    def _sources(
        self, record: Record, traits: Traits, taint: Taint, given: list[TensorEntry]
    ) -> frozenset[Birth] | None:
        """The births that explain what a record gave: none if it was meant. None if it is a birth itself."""
        if traits.skip == UNINITIALISED or traits.inspects:
            return frozenset()
        if record.kind != "builtin":  # The ops inside it may have been recorded, and they started later.
            taint |= Taint(
                frozenset(b for b in self._by_line.values() if max(b.carriers, default=-1) > record.id)
            )
        if taint.births:
            return taint.births
        numbers = [leaf for leaf in leaves((record.args, dict(record.kwargs))) if isinstance(leaf, float)]
        if taint.nan or any(map(math.isnan, numbers)):
            if any(entry.nan_count and not entry.producer_ids for entry in record.inputs):
                self._log.note(
                    "Some inputs held NaN that no recorded op made. Check the data and the weights."
                )
            return frozenset()
        passes = traits.pointwise or traits.selects or traits.saturates
        meant = (taint.inf or any(map(math.isinf, numbers))) and passes and record.phase != BACKWARD
        # A mask is -inf. A loss that turns it into +inf has been handed a masked target.
        becomes_loss = traits.cancels and not traits.pointwise and all(entry.shape == () for entry in given)
        return frozenset() if meant and not becomes_loss and not any(e.nan_count for e in given) else None

    def _born(
        self, record: Record, traits: Traits, verdict: Verdict, describe: Callable[[], Finding | None]
    ) -> Birth:
        line = plain_name(record.op), record.file, record.line
        if (earlier := self._by_line.get(line)) and earlier.stands:
            self._log.repeat(earlier.number, verdict)
            return earlier
        if earlier and earlier.shown:
            self._log.withdraw(earlier.number)
        finding = describe()
        birth = self._by_line[line] = Birth(self._log.new_number(), finding, explodes=traits.explodes)
        if finding and finding.worst:
            birth.overflow = is_overflow(finding.worst)
            limits = limits_of(finding.outputs[0][1])
            lowest = min((entry.min or 0 for entry in record.inputs), default=0)
            birth.is_mask = bool(limits and finding.worst.got < 0 and lowest <= -0.999 * limits.largest)
        return birth

    def _carry(self, record: Record, births: frozenset[Birth], given: list[TensorEntry]) -> None:
        self._by_record[record.id] = births
        if len(self._by_record) > _REMEMBERED:
            del self._by_record[next(iter(self._by_record))]
        for birth in births:
            if birth.finding and len(birth.carriers) < _REMEMBERED:
                birth.carriers.add(record.id)
                birth.looks.update((e.shape, (e.nan_count or 0) + (e.inf_count or 0)) for e in given)

    def _excuse_scaled_gradients(self) -> None:
        for birth in self._by_line.values():
            if birth.finding and birth.finding.phase == BACKWARD and birth.overflow:
                birth.finding = None
                birth.carriers.clear()
                self._log.note("Gradients overflowed where a gradient scaler was there to skip the step.")

    def _publish(self) -> None:
        """Tells the client what would stand if the worker died now. The tensors follow at the end."""
        for birth in self._by_line.values():
            if birth.stands and birth.finding and not birth.shown:
                self._log.report(birth.number, replace(birth.finding, evidence=None))
            elif birth.shown and not birth.stands:
                self._log.withdraw(birth.number)
            birth.shown = birth.stands


def _nonfinite(entries: Iterable[TensorEntry | None]) -> list[TensorEntry]:
    return [entry for entry in entries if entry and (entry.nan_count or entry.inf_count)]


def _harm(birth: Birth, record: Record, traits: Traits, taint: Taint) -> str:
    """The harm in an op's turning a NaN or Inf into finite values, if there is any."""
    floats = [entry for entry in record.outputs if limits_of(entry.dtype)]
    where = f"{record.name} (line {record.line})"
    if traits.clips and birth.overflow and not birth.is_mask and _at_the_limit(floats):
        return f"{where} then clips it to the end of the range, so later values are finite and wrong"
    if (traits.selects and floats) or traits.saturates:
        return ""
    if taint.nan or (birth.overflow and not birth.explodes and not birth.is_mask):
        return f"{where} then turns it into a finite value, which is wrong"
    return ""


def _at_the_limit(entries: Sequence[TensorEntry]) -> bool:
    return any(
        (limits := limits_of(entry.dtype)) and max(entry.max or 0, -(entry.min or 0)) > limits.largest / 2
        for entry in entries
    )
