"""Values on their way from a device. Each holds a pinned buffer until it has been given to the sink."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from numpy.typing import NDArray

from opscope.hooks.ops.record import StoredValue, TensorEntry, content_id
from opscope.hooks.recording.sink import Sink
from opscope.hooks.tensors.arrays import raw_bytes
from opscope.hooks.tensors.dtypes import numpy_dtype

_MOST_BYTES = 256 << 20
"""With more than this under way, the host waits for the oldest."""


class PendingCopies:
    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._entries: deque[tuple[TensorEntry, int]] = deque()
        self._bytes = 0

    def expect(self, entry: TensorEntry, wait: Callable[[], NDArray[Any]]) -> None:
        entry.value_source = cache(partial(_kept, self._sink, entry.dtype, wait))
        size = math.prod(entry.shape) * numpy_dtype(entry.dtype).itemsize
        self._collect(beyond=_MOST_BYTES - size)
        self._entries.append((entry, size))
        self._bytes += size

    def expect_too(self, entry: TensorEntry) -> None:
        """For an entry that shares the value of one that is expected already."""
        self._entries.append((entry, 0))

    def finish(self) -> None:
        if not self._sink.waits:
            self._collect(beyond=-1)
        self._entries.clear()

    def _collect(self, beyond: int) -> None:
        entries = self._entries
        while entries and (self._bytes > beyond or not entries[0][0].value_is_pending):
            entry, size = entries.popleft()
            self._bytes -= size
            entry.stored_value()


def _kept(sink: Sink, dtype: str, wait: Callable[[], NDArray[Any]]) -> StoredValue | None:
    try:
        elements = wait()
    except RuntimeError:
        if sink.waits:  # So the program stops at the very op that made its device fail.
            raise
        return None
    return sink.keep(content_id(dtype, raw_bytes(elements)), elements)
