"""A call that is being timed."""

from __future__ import annotations

import gc
import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from opscope.hooks.frameworks.registry import in_use
from opscope.hooks.frameworks.runtime import Runtime
from opscope.hooks.frameworks.timer import Timer
from opscope.hooks.ops.record import Record
from opscope.hooks.recording.recorder import Recorder
from opscope.hooks.recording.sink import LiveCall, Sink
from opscope.worker.call import Call
from opscope.worker.timing.inputs import Inputs
from opscope.worker.timing.sampling import sample

_BLOCK_SECONDS = 2e-3
"""Shorter calls are timed several at once: a median of single calls would miss their rare slow ones."""


class _Discard(Sink):
    summaries = False

    def add(self, record: Record, call: LiveCall | None) -> None:
        pass


class Subject:
    """Making one makes the first call, whose result goes to `on_output` before the inputs are restored."""

    def __init__(self, call: Call, device: str, on_output: Callable[[Any], None] | None = None) -> None:
        self._call, self._device = call, device
        self._inputs = Inputs(call)
        began = time.perf_counter()
        output = call()
        # Only now, because the call may import its framework.
        self._runtimes = list(in_use(Runtime).values())
        self._timers = list(in_use(Timer).values())
        self.synchronize()
        self._first_call = time.perf_counter() - began
        if on_output:
            on_output(output)
        self._changes_inputs = self._inputs.keep_changed()

    def synchronize(self) -> None:
        for runtime in self._runtimes:
            runtime.synchronize(self._device)

    @contextmanager
    def as_at_first(self) -> Iterator[Call]:
        """Gives the call with its inputs restored and the device idle, and holds off garbage collection."""
        self._inputs.restore()
        self.synchronize()
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield self._call
        finally:
            if collecting:
                gc.enable()

    def time(self, repeats: int | None, min_time: float) -> dict[str, Any]:
        """The fields of a `Timing` that come from sampling."""
        stopwatch = next(filter(None, (timer.stopwatch(self._device) for timer in self._timers)), None)
        calls = 1 if stopwatch or self._changes_inputs else self._calls_per_block()

        def take() -> float:
            with self.as_at_first() as call:
                return stopwatch(call) if stopwatch else self._on_host_clock(calls)

        samples = sample(take, repeats, min_time)
        return {
            "samples": tuple(samples.seconds),
            "calls_per_sample": calls,
            "first_call": self._first_call,
            "warmups": samples.warmups * calls,
            "settled": samples.settled,
            "clock": "device" if stopwatch else "host",
            "restored": self._changes_inputs,
        }

    def peak_memory(self) -> int | None:
        """From a call of its own, because watching the host's memory slows it."""
        peaks: list[int] = []
        with self.as_at_first() as call, ExitStack() as watching:
            for timer in self._timers:
                watching.enter_context(timer.watch_memory(self._device, peaks.append))
            call()
            self.synchronize()
        return sum(peaks) if peaks else None

    def devices(self) -> list[str]:
        """Where its ops run, from a call of its own."""
        with self.as_at_first() as call, Recorder(_Discard()) as recorder:
            call()
        return recorder.devices

    def _calls_per_block(self) -> int:
        if self._first_call > 1:
            return 1
        quickest = min(self._on_host_clock(1) for _ in range(3))
        return max(1, int(_BLOCK_SECONDS / quickest))

    def _on_host_clock(self, calls: int) -> float:
        function, args, kwargs = self._call.function, self._call.args, self._call.kwargs
        turns = itertools.repeat(None, calls)
        began = time.perf_counter()
        for _ in turns:
            function(*args, **kwargs)
        self.synchronize()
        return (time.perf_counter() - began) / calls
