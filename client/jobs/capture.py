"""The client's side of a capture: the worker sends a trace file piece by piece, and this writes it down."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace

from opscope.client.future import RequestFuture
from opscope.client.request import Request
from opscope.hooks.files import FilePath, check_writable
from opscope.hooks.ranks import rank_path
from opscope.hooks.recording.filters import Filters
from opscope.hooks.trace.output import TraceOutput
from opscope.hooks.trace.trace import Trace


def capture(
    send: Callable[[Sequence[Request]], RequestFuture],
    nproc: int | None,
    request: Request,
    filters: Filters,
    *,
    tensors: bool,
    path: FilePath | None,
    value: bool,
    on_progress: Callable[[int, int], None] | None,
) -> list[Trace]:
    """One trace a rank. If the capture fails or is interrupted, the exception has a `trace` so far."""
    with contextlib.ExitStack() as stack:
        if path is None:  # The trace holds the file open, so it lasts exactly as long as the trace.
            path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory(prefix="opscope-")), "trace")
        paths = [rank_path(path, rank) for rank in range(nproc)] if nproc else [path]
        for each in paths:
            check_writable(each)

        def moved() -> None:
            if on_progress:
                on_progress(sum(each.records for each in downloads), sum(each.size for each in downloads))

        downloads = [_Download(os.path.abspath(each), moved) for each in paths]
        request = replace(
            request,
            settings={**request.settings, "filters": filters.as_dict(), "tensors": tensors, "value": value},
        )
        future = send(
            [
                replace(request, on_stream=download.take, on_retry=download.restart)
                if not nproc or filters.keeps_rank(rank)
                else request
                for rank, download in enumerate(downloads)
            ]
        )
        try:
            results = future.result() if nproc else [future.result()]
        except BaseException as error:
            future.cancel()  # No more bytes come once it returns.
            for rank, download in enumerate(downloads):
                with contextlib.suppress(OSError, ValueError):  # What stopped the capture matters more.
                    trace = download.finish(succeeded=False)
                    if rank == (getattr(error, "rank", None) or 0):
                        error.trace = trace  # type: ignore[attr-defined]
            raise
        traces = []
        for download, result in zip(downloads, results, strict=True):
            trace = download.finish(succeeded=True)
            traces.append(Trace() if trace is None else trace)
            traces[-1].value = result
        return traces


class _Download:
    """No file is made until the first bytes come, in case the request never runs."""

    def __init__(self, path: str, moved: Callable[[], None]) -> None:
        self.records = self.size = 0
        self._path = path
        self._moved = moved
        self._output: TraceOutput | None = None

    def restart(self) -> None:
        if self._output:
            self._output.discard()
        self._output = None

    def take(self, data: memoryview, records: int) -> None:
        self._output = self._output or TraceOutput(self._path)
        self._output.write(data, records)
        self.records, self.size = records, self._output.size
        self._moved()

    def finish(self, succeeded: bool) -> Trace | None:
        return self._output.finish(succeeded) if self._output else None
