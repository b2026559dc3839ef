"""Follows each NaN and Inf from the op that made it, to learn whether it does harm.

- An op is its origin if none that went in explains it. A mask that the program asked for has no origin.
- Ops that pass it on are only tainted.
- It is harmless if all that take it leave it behind on purpose, as `where` does, or give what they would
  for a very large number, as `softmax` does.
- It is harmful if it turns into a wrong finite value, or if it lasts: in a gradient, a loss or the result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from opscope.hooks.auditing.diagnostics.nonfinite_origin import is_overflow
from opscope.hooks.auditing.findings_log import FindingsLog
from opscope.hooks.auditing.results import Finding, Verdict
from opscope.hooks.ops.arguments import leaves
from opscope.hooks.ops.call import Array
from opscope.hooks.ops.record import BACKWARD, Record, TensorEntry
from opscope.hooks.ops.traits import UNINITIALISED, Traits, plain_name
from opscope.hooks.tensors.formats import is_lowest, limits_of

_REMEMBERED = 20_000
"""How many of the latest records with a NaN or Inf are known by id."""
_FROM_OUTSIDE = "Some inputs held NaN that no recorded op made. Check the data and the weights."


@dataclass(eq=False, slots=True)
class Origin:
    """A line of the program that makes NaN or Inf."""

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

    origins: frozenset[Origin] = frozenset()
    nan: bool = False
    inf: bool = False

    def __or__(self, other: Taint) -> Taint:
        return Taint(self.origins | other.origins, self.nan or other.nan, self.inf or other.inf)


class Nonfinite:
    def __init__(self, log: FindingsLog) -> None:
        self._log = log
        self._by_line: dict[tuple[str, str, int], Origin] = {}
        self._by_record: dict[int, frozenset[Origin]] = {}
        self._outside = Origin(-1)  # Of the NaNs that no recorded op made.

    def taint_of(self, entries: Iterable[TensorEntry | None]) -> Taint:
        taint = Taint()
        for entry in _nonfinite(entries):
            known = [self._by_record[id] for id in entry.producer_ids if id in self._by_record]
            # A write through an alias hides the producer. Values that no op has taken are then the likeliest.
            untaken = frozenset(origin for origin in self._by_line.values() if origin.carriers)
            origins = frozenset[Origin]().union(*known) if known else untaken
            taint |= Taint(origins, bool(entry.nan_count), bool(entry.inf_count))
        return taint

    def starts_at(self, record: Record, traits: Traits, saved: Taint) -> bool:
        """Whether `follow` will take the record for an origin."""
        if not (given := _given(record)):
            return False
        taint = self.taint_of(_taken(record)) | (saved if record.phase == BACKWARD else Taint())
        return self._sources(record, traits, taint, given) is None

    def follow(
        self,
        record: Record,
        traits: Traits,
        saved: Taint,
        verdict: Verdict,
        describe: Callable[[], Finding | None],
    ) -> None:
        """`saved` is the taint of a backward record's forward inputs. `describe` is called for an origin."""
        taken, given = _taken(record), _given(record)
        taint = self.taint_of(taken)
        if traits.unscales:
            self._excuse_scaled_gradients()
        if not traits.inspects:
            for origin in taint.origins:
                origin.carriers.difference_update(id for entry in taken for id in entry.producer_ids)
        if given:
            origins = self._sources(record, traits, taint | saved, given)
            if origins is None:
                origins = frozenset([self._originate(record, traits, verdict, describe)])
            self._carry(record, origins, given)
            # Until an op computes with it, it may be uninitialised memory that is being laid out.
            if self._outside in origins and record.kind == "builtin" and not (traits.moves or traits.skip):
                self._log.note(_FROM_OUTSIDE)
        elif record.phase != BACKWARD and not traits.inspects:
            for origin in taint.origins:
                origin.harm = origin.harm or _harm(origin, record, traits, taint)
        if taken or given or traits.unscales:
            self._publish()

    def disown(self, record: Record) -> None:
        """Whatever NaN or Inf the record gave is accounted for, and so is what that taints."""
        if given := _given(record):
            self._carry(record, frozenset([Origin(-1)]), given)

    def finish(self, returned: Callable[[], Iterable[Array]]) -> None:
        """`returned` gives the tensors that the target returned."""
        suspects = [origin for origin in self._by_line.values() if origin.finding]
        if not all(origin.stands for origin in suspects):
            looks = {
                (a.shape, int(np.count_nonzero(~np.isfinite(a)))) for a in returned() if limits_of(a.dtype)
            }
            for origin in suspects:
                if not origin.harm and origin.looks & looks:
                    origin.harm = "it reaches the result"
        for origin in suspects:
            if origin.stands and origin.finding:
                harm = origin.harm or "nothing after it makes the values finite again"
                self._log.report(
                    origin.number, replace(origin.finding, message=f"{origin.finding.message}; {harm}")
                )

    def _sources(
        self, record: Record, traits: Traits, taint: Taint, given: list[TensorEntry]
    ) -> frozenset[Origin] | None:
        """The origins that explain what a record gave: none if it was meant. None if it is one itself."""
        if traits.skip == UNINITIALISED or traits.inspects:
            return frozenset()
        if record.kind != "builtin":  # The ops inside it may have been recorded, and they started later.
            taint |= Taint(
                frozenset(b for b in self._by_line.values() if max(b.carriers, default=-1) > record.id)
            )
        if taint.origins:
            return taint.origins
        numbers = [leaf for leaf in leaves((record.args, dict(record.kwargs))) if isinstance(leaf, float)]
        if taint.nan or any(map(math.isnan, numbers)):
            is_given = any(entry.nan_count and not entry.producer_ids for entry in record.inputs)
            return frozenset([self._outside] if is_given else [])
        passes = traits.pointwise or traits.moves or traits.selects or traits.saturates
        meant = (taint.inf or any(map(math.isinf, numbers))) and passes and record.phase != BACKWARD
        # A mask is -inf. A loss that turns it into +inf has been handed a masked target.
        becomes_loss = traits.adds_one and not traits.pointwise and all(entry.shape == () for entry in given)
        return frozenset() if meant and not becomes_loss and not any(e.nan_count for e in given) else None

    def _originate(
        self, record: Record, traits: Traits, verdict: Verdict, describe: Callable[[], Finding | None]
    ) -> Origin:
        line = plain_name(record.op), record.file, record.line
        if (earlier := self._by_line.get(line)) and earlier.stands:
            self._log.repeat(earlier.number, verdict)
            return earlier
        if earlier and earlier.shown:
            self._log.withdraw(earlier.number)
        finding = describe()
        origin = self._by_line[line] = Origin(self._log.new_number(), finding, explodes=traits.explodes)
        if finding and finding.worst:
            # With no replay the true value is unknown, and a float16 gradient has most likely overflowed.
            gradients = (entry for entry in (*record.grad_outputs, *record.grad_inputs) if entry)
            is_likely = verdict.score is None and any(entry.dtype == "float16" for entry in gradients)
            origin.overflow = is_overflow(finding.worst) or is_likely
            lowest = min((entry.min or 0 for entry in record.inputs), default=0)
            origin.is_mask = finding.worst.got < 0 and is_lowest(lowest, finding.outputs[0][1])
        return origin

    def _carry(self, record: Record, origins: frozenset[Origin], given: list[TensorEntry]) -> None:
        self._by_record[record.id] = origins
        if len(self._by_record) > _REMEMBERED:
            del self._by_record[next(iter(self._by_record))]
        for origin in origins:
            if origin.finding and len(origin.carriers) < _REMEMBERED:
                origin.carriers.add(record.id)
                origin.looks.update((e.shape, (e.nan_count or 0) + (e.inf_count or 0)) for e in given)

    def _excuse_scaled_gradients(self) -> None:
        for origin in self._by_line.values():
            if origin.finding and origin.finding.phase == BACKWARD and origin.overflow:
                origin.finding = None
                origin.carriers.clear()
                self._log.note("Gradients overflowed where a gradient scaler was there to skip the step.")

    def _publish(self) -> None:
        """Tells the client what would stand if the worker died now. The tensors follow at the end."""
        for origin in self._by_line.values():
            if origin.stands and origin.finding and not origin.shown:
                self._log.report(origin.number, replace(origin.finding, evidence=None))
            elif origin.shown and not origin.stands:
                self._log.withdraw(origin.number)
            origin.shown = origin.stands


def _nonfinite(entries: Iterable[TensorEntry | None]) -> list[TensorEntry]:
    return [entry for entry in entries if entry and (entry.nan_count or entry.inf_count)]


def _taken(record: Record) -> list[TensorEntry]:
    return _nonfinite(record.grad_outputs if record.phase == BACKWARD else record.inputs)


def _given(record: Record) -> list[TensorEntry]:
    return _nonfinite((*record.outputs, *record.changed.values(), *record.grad_inputs))


def _harm(origin: Origin, record: Record, traits: Traits, taint: Taint) -> str:
    """The harm in an op's turning a NaN or Inf into finite values, if there is any."""
    floats = [entry for entry in record.outputs if limits_of(entry.dtype)]
    where = f"{record.name} (line {record.line})"
    if traits.clips and origin.overflow and not origin.is_mask and _at_the_limit(floats):
        return f"{where} then clips it to the end of the range, so later values are finite and wrong"
    if (traits.selects and floats) or traits.saturates:
        return ""
    if taint.nan or (origin.overflow and not origin.explodes and not origin.is_mask):
        return f"{where} then turns it into a finite value, which is wrong"
    return ""


def _at_the_limit(entries: Sequence[TensorEntry]) -> bool:
    return any(
        (limits := limits_of(entry.dtype)) and max(entry.max or 0, -(entry.min or 0)) > limits.largest / 2
        for entry in entries
    )
