"""The client's side of a capture: the worker sends a trace file piece by piece, and this writes it down."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import BinaryIO

from opscope.client.errors import OpscopeError
from opscope.client.future import RequestFuture
from opscope.client.request import Request
from opscope.hooks.recording.filters import Filters
from opscope.hooks.trace.trace import Trace
from opscope.hooks.trace.writer import check_writable, new_file, write_to


def capture(
    send: Callable[[Request], RequestFuture],
    request: Request,
    filters: Filters,
    *,
    tensors: bool,
    path: str | os.PathLike[str] | None,
    value: bool = True,
    on_progress: Callable[[int, int], None] | None = None,
) -> Trace:
    """If the capture fails, its error has the records so far as `trace`.

    `value` asks for the target's result. `on_progress` is given the numbers of records and bytes so far.
    """
    with ExitStack() as stack:
        if path is None:  # The trace holds the file open, so it lasts exactly as long as the trace.
            path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory(prefix="opscope-")), "trace")
        check_writable(path)
        download = _Download(os.path.abspath(path), stack, on_progress)
        settings = {"filters": filters.as_dict(), "tensors": tensors, "value": value}
        future = send(replace(request, settings=settings, on_stream=download.take, on_retry=download.restart))
        stack.callback(future.cancel)  # After Ctrl-C, this frees the device.
        try:
            result = future.result()
        except OpscopeError as error:
            error.trace = Trace.load(download.path) if download.size else None
            raise
        trace = Trace.load(download.path)
        trace.value = result
        return trace


class _Download:
    """An earlier file at the path is kept until the first bytes come, in case the request never runs."""

    def __init__(self, path: str, stack: ExitStack, on_progress: Callable[[int, int], None] | None) -> None:
        self.path = path
        self.size = 0
        self._stack = stack
        self._on_progress = on_progress
        self._file: BinaryIO | None = None

    def restart(self) -> None:
        self._file, self.size = None, 0

    def take(self, data: memoryview, records: int) -> None:
        self._file = self._file or self._stack.enter_context(new_file(self.path))
        write_to(self._file)(data, records)
        self.size += len(data)
        if self._on_progress:
            self._on_progress(records, self.size)
