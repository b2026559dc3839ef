"""Captures in this process."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from opscope.hooks.ops.record import Record
from opscope.hooks.recording.bypass import bypass_names
from opscope.hooks.recording.filters import Filters
from opscope.hooks.recording.recorder import Recorder, own_recorder
from opscope.hooks.recording.sink import LiveCall, Sink
from opscope.hooks.trace.output import TraceOutput
from opscope.hooks.trace.trace import Trace
from opscope.hooks.trace.writer import TraceWriter


@contextmanager
def capture(
    *,
    tensors: bool = False,
    path: str | os.PathLike[str] | None = None,
    bypass: str | Iterable[str] | None = None,
    ops: str | Iterable[str] | None = None,
    modules: str | Iterable[str] | None = None,
    phases: str | Iterable[str] | None = None,
    level: str = "op",
    steps: int | Iterable[int] | None = None,
    ranks: int | Iterable[int] | None = None,
) -> Iterator[Trace]:
    """Records every op that this thread runs inside the block, forward and backward.

        with capture(tensors=True) as trace:
            model(x).sum().backward()
        trace["linear.0.backward"].grad_inputs[1].value

    `tensors` keeps values as well as summaries. With `path`, records go to that file instead of memory, and
    the trace has them once the block has ended. `ops` and `modules` are glob patterns, `phases` is `forward`
    or `backward`, and `level="module"` records modules instead of ops. `steps` and `ranks` count from 0.
    The ops that `bypass` names run on the host's reference, in place of their device.

    If the block raises, an earlier file at `path` stays, and the records are in the file `trace.path`.
    """
    filters = Filters.of(ops=ops, modules=modules, phases=phases, level=level, steps=steps, ranks=ranks)
    bypassed = bypass_names(bypass)
    records: list[Record] = []
    trace = _CapturedTrace(records)
    with ExitStack() as stack:
        if path is None:
            sink: Sink = _InMemory(trace, records, tensors)
        else:
            output = stack.enter_context(trace.written_to(path))
            sink = stack.enter_context(TraceWriter(output.write, values=tensors))
        trace.recorder = stack.enter_context(Recorder(sink, filters, bypass=bypassed))
        try:
            yield trace
        finally:
            trace.recorder = None


def step() -> None:
    """As `trace.step()`, for code that has no trace at hand, as on a worker. Outside a capture, nothing."""
    if recorder := own_recorder():
        recorder.step()


def pause() -> None:
    """As `trace.pause()`, for code that has no trace at hand. Outside a capture, nothing."""
    if recorder := own_recorder():
        recorder.pause()


def resume() -> None:
    """As `trace.resume()`, for code that has no trace at hand. Outside a capture, nothing."""
    if recorder := own_recorder():
        recorder.resume()


class _CapturedTrace(Trace):
    recorder: Recorder | None = None
    """While the capture runs."""

    @contextmanager
    def written_to(self, path: str | os.PathLike[str]) -> Iterator[TraceOutput]:
        """Afterwards the trace reads its records from there, even if the block has raised."""
        output, pid, succeeded = TraceOutput(path), os.getpid(), False
        try:
            yield output
            succeeded = True
        except SystemExit as exit:
            succeeded = not exit.code
            raise
        finally:
            # A forked child leaves the block too, and the file is not its own.
            if os.getpid() == pid and (written := output.finish(succeeded)) is not None:
                vars(self).update(vars(written))

    def _running(self) -> Recorder:
        return self.recorder or super()._running()


class _InMemory(Sink):
    parameter_gradients = True

    def __init__(self, trace: Trace, records: list[Record], values: bool) -> None:
        self.values = values
        self._trace, self._records = trace, records

    def add(self, record: Record, call: LiveCall | None) -> None:
        self._records.append(record)

    def describe(self, header: Mapping[str, Any]) -> None:
        self._trace.header = dict(header)

    def note(self, text: str) -> None:
        self._trace.notes.append(text)
