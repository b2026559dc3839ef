"""The sink of a quick audit. It summarises every tensor, and copies only those that it judges."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from opscope.hooks.auditing.gaps import BYPASSED, REPEAT
from opscope.hooks.auditing.judgement import Judgement
from opscope.hooks.auditing.quick.sampling import Sampler
from opscope.hooks.auditing.quick.schedule import Extent, Schedule, kind_of
from opscope.hooks.auditing.ranks.sink import RankSink
from opscope.hooks.auditing.record_check import Forward, RecordCheck, results_of
from opscope.hooks.auditing.results import Finding
from opscope.hooks.auditing.saved_inputs import SavedInputs
from opscope.hooks.frameworks.replayer import NoReference
from opscope.hooks.ops.call import Array
from opscope.hooks.ops.op import COMPILED
from opscope.hooks.ops.record import FORWARD, Record, TensorEntry
from opscope.hooks.ops.traits import UNINITIALISED
from opscope.hooks.recording.sink import LiveCall

_NOT_REPLAYED = "--quick had not kept its inputs, so it was not replayed"


class QuickSink(RankSink):
    values, borrows = False, True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._schedule, self._sampler = Schedule(), Sampler()
        self._chosen: dict[int, Extent] = {}  # The forward calls that are running and will be judged.
        self._kind: Hashable = None  # That of the forward record that is being added.

    def before(self, record: Record) -> None:
        if record.phase == FORWARD and (extent := self._choose(record)) is not Extent.NONE:
            self._chosen[record.id] = extent
            _copy(record.inputs)
        super().before(record)

    def redistributed(self, before: TensorEntry, after: TensorEntry) -> None:
        _copy((before, after))
        super().redistributed(before, after)

    def add(self, record: Record, call: LiveCall | None) -> None:
        self._kind = kind_of(record) if call else None  # Before a distributed tensor's entry is restated.
        try:
            super().add(record, call)
        finally:
            self._chosen.pop(record.id, None)
            _hand_back(record)

    def finish(self, returned: Callable[[], Iterable[Array]]) -> None:
        for op in self._schedule.missed_backwards.values():
            self._log.unseen(
                f"one kind of {op} had a backward pass only in repeats that were passed over",
                "Audit one more step, or without --quick",
            )
        super().finish(returned)

    def _choose(self, record: Record) -> Extent:
        """Collectives are matched across ranks, and regions replayed through their twins, so all are kept."""
        if record.kind in ("collective", COMPILED) or self._twin:
            return Extent.UNLESS_LARGE
        return self._schedule.forward(kind_of(record))

    def _keep(self, record: Record, live: LiveCall, forward: Forward) -> None:
        forward.kind = self._kind
        if record.id in self._chosen:
            super()._keep(record, live, forward)
        else:
            self._opinions.forget(record)

    def _checked(self, check: type[RecordCheck], record: Record, forward: Forward) -> RecordCheck:
        if forward.twin:
            return super()._checked(check, record, forward)
        if record.phase == FORWARD:
            extent = self._chosen.get(record.id, Extent.NONE)
            has_inputs = extent is not Extent.NONE or not record.changed
        else:
            has_inputs = bool(forward.saved)
            extent = self._schedule.backward(forward.kind, record, has_inputs)

        is_origin = self._nonfinite.starts_at(record, forward.traits, forward.taint)
        if record.error or (is_origin and has_inputs):
            checked = super()._checked(check, record, forward)
        elif extent is Extent.NONE:
            checked = _PassedOver(record, forward, self._saved_inputs)
        else:
            is_suspect = forward.kind in self._schedule.suspects
            ask = partial(self._sampler.judge, extent=extent, is_suspect=is_suspect)
            checked = check(record, forward, self._saved_inputs, ask)
        if is_origin or checked.judgement.fault or checked.judgement.precision_loss:
            self._schedule.suspects.add(forward.kind)
        return checked


class _PassedOver(RecordCheck):
    """It reads no value, unless its NaN or Inf has to be described."""

    def _read(self, saved_inputs: SavedInputs) -> None:
        if self._record.phase != FORWARD:
            self.call = replace(self.call, grad_outputs=[])

    def _judge(self) -> Judgement:
        skip = self._forward.traits.skip
        return Judgement(reason=skip if skip in (BYPASSED, UNINITIALISED) else REPEAT)

    def nonfinite(self) -> Finding | None:
        with contextlib.suppress(NoReference):
            self._got = results_of(self._record)
        finding = super().nonfinite()
        return finding and replace(finding, message=f"{finding.message}; {_NOT_REPLAYED}", evidence=None)


def _copy(entries: Iterable[TensorEntry]) -> None:
    for entry in entries:
        entry.stored_value()


def _hand_back(record: Record) -> None:
    """An entry that was never asked for its value would keep the program's tensor alive."""
    given = *record.outputs, *record.changed.values(), *record.grad_inputs
    for entry in (*record.inputs, *record.grad_outputs, *given):
        if entry and entry.value_is_pending:
            entry.value_source = None
