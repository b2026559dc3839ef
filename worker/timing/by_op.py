"""Where a call's time goes: each op is timed alone, with the device idle before it and after it."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from opscope.hooks.ops.record import Record
from opscope.hooks.recording.recorder import Recorder
from opscope.hooks.recording.sink import LiveCall, Sink
from opscope.worker.timing.subject import Subject

_MOST_RUNS = 9
_PATIENCE_SECONDS = 1.0


class _Spent(NamedTuple):
    seconds: float
    module: str
    file: str
    line: int


class _Stopwatch(Sink):
    summaries = False

    def __init__(self, synchronize: Callable[[], None]) -> None:
        self.spent: dict[tuple[str, str], list[_Spent]] = defaultdict(list)
        self._synchronize = synchronize
        self._clocks: dict[int, float] = {}
        """By record: when it began, and later how long it took."""
        self._counted = 0.0
        """The seconds that ops have been given. An op with others inside gets only what those leave."""

    def before(self, record: Record) -> None:
        self._synchronize()
        self._clocks[record.id] = time.perf_counter() - self._counted

    def after(self, record: Record) -> None:
        self._synchronize()
        self._clocks[record.id] = seconds = time.perf_counter() - self._counted - self._clocks[record.id]
        self._counted += seconds

    def add(self, record: Record, call: LiveCall | None) -> None:
        seconds = self._clocks.pop(record.id)
        self.spent[record.op, record.phase].append(_Spent(seconds, record.module, record.file, record.line))


def time_ops(subject: Subject) -> list[tuple[Any, ...]]:
    """The fields of an `OpTime` for each op and phase, the slowest first. Each time is a median of runs."""
    began = time.perf_counter()
    runs = [_run(subject)]
    while len(runs) < _MOST_RUNS and time.perf_counter() - began < _PATIENCE_SECONDS:
        runs.append(_run(subject))
    rows = []
    for key, calls in runs[-1].items():
        seconds = statistics.median_low(sum(call.seconds for call in run[key]) for run in runs if key in run)
        rows.append((*key, len(calls), seconds, *max(calls)[1:]))
    return sorted(rows, key=lambda row: -row[3])


def _run(subject: Subject) -> dict[tuple[str, str], list[_Spent]]:
    stopwatch = _Stopwatch(subject.synchronize)
    with subject.as_at_first() as call, Recorder(stopwatch):
        call()
    return stopwatch.spent
