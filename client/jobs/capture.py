"""The client's side of a capture: the worker sends a trace file piece by piece, and this writes it down."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable
from dataclasses import replace

from opscope.client.future import RequestFuture
from opscope.client.request import Request
from opscope.hooks.files import FilePath, check_writable
from opscope.hooks.recording.filters import Filters
from opscope.hooks.trace.output import TraceOutput
from opscope.hooks.trace.trace import Trace


def capture(
    send: Callable[[Request], RequestFuture],
    request: Request,
    filters: Filters,
    *,
    tensors: bool,
    path: FilePath | None,
    value: bool,
    on_progress: Callable[[int, int], None] | None,
) -> Trace:
    """If the capture fails or is interrupted, the exception has the records so far as `trace`."""
    with contextlib.ExitStack() as stack:
        if path is None:  # The trace holds the file open, so it lasts exactly as long as the trace.
            path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory(prefix="opscope-")), "trace")
        check_writable(path)
        download = _Download(os.path.abspath(path), on_progress)
        settings = {"filters": filters.as_dict(), "tensors": tensors, "value": value}
        future = send(replace(request, settings=settings, on_stream=download.take, on_retry=download.restart))
        try:
            result = future.result()
        except BaseException as error:
            future.cancel()  # No more bytes come once it returns.
            with contextlib.suppress(OSError, ValueError):  # What stopped the capture matters more.
                error.trace = download.finish(succeeded=False)  # type: ignore[attr-defined]
            raise
        if (trace := download.finish(succeeded=True)) is None:
            trace = Trace()
        trace.value = result
        return trace


class _Download:
    """No file is made until the first bytes come, in case the request never runs."""

    def __init__(self, path: str, on_progress: Callable[[int, int], None] | None) -> None:
        self._path = path
        self._on_progress = on_progress
        self._output: TraceOutput | None = None

    def restart(self) -> None:
        if self._output:
            self._output.discard()
        self._output = None

    def take(self, data: memoryview, records: int) -> None:
        self._output = self._output or TraceOutput(self._path)
        self._output.write(data, records)
        if self._on_progress:
            self._on_progress(records, self._output.size)

    def finish(self, succeeded: bool) -> Trace | None:
        return self._output.finish(succeeded) if self._output else None
