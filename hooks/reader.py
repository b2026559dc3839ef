"""Reads tensors into entries.

Nothing but its bytes proves that a tensor is unchanged: kernels, NumPy and raw pointers all write without
telling the framework. So a tensor on the host is hashed each time, and the hash finds its earlier summary.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opscope.hooks.adapters.interceptor import Interceptor
from opscope.hooks.record import Entry, Summary, content_id, memory_order
from opscope.hooks.sink import Sink
from opscope.hooks.summary import Batches

_REMEMBERED = 1 << 14


class Reader:
    def __init__(self, sink: Sink, note: Callable[[str], None]) -> None:
        self._sink = sink
        self._note = note
        self._batches = Batches()
        self._summaries: dict[Hashable, Callable[[], Summary]] = {}
        self.accelerator: str | None = None
        """The device of the latest tensor that was not on the host."""

    def read(self, interceptor: Interceptor, tensor: Any) -> Entry:
        """An entry for `tensor` as it is now."""
        entry = interceptor.describe(tensor)
        sink = self._sink
        if entry.device != "cpu" and self._read_on_device(interceptor, tensor, entry):
            return entry
        if not (sink.summaries or sink.values):
            return entry
        array = interceptor.host_array(tensor)
        if array is None:
            if entry.device != "meta":
                self._note(f"{interceptor.kind_of(tensor)} tensors have no summaries or values")
            return entry

        in_order = array.flags.c_contiguous
        elements = array if in_order else array.transpose(memory_order(entry.strides))
        if not elements.flags.c_contiguous:
            if not sink.values:  # A copy to hash would cost as much as the summary.
                entry._summary = self._batches.summarize(array)
                return entry
            elements = elements.copy()
        content = content_id(entry.dtype, elements)
        if sink.values:
            entry._stored = sink.keep(content, elements.reshape(-1))
        if sink.summaries:
            key = content if in_order else (content, entry.shape, entry.strides)
            entry._summary = self._summaries.get(key) or self._summarize(key, array)
        return entry

    def fingerprint(self, interceptor: Interceptor, tensor: Any) -> Hashable:
        """Something that changes when `tensor` is written to."""
        entry = interceptor.describe(tensor)
        array = interceptor.host_array(tensor) if entry.device == "cpu" else None
        if array is None:
            return interceptor.version(tensor)
        return content_id(entry.dtype, np.ascontiguousarray(array.transpose(memory_order(entry.strides))))

    def finish(self) -> None:
        """Computes the summaries that are still owed."""
        self._batches.finish()
        self._summaries.clear()

    def _summarize(self, key: Hashable, array: NDArray[Any]) -> Callable[[], Summary]:
        if len(self._summaries) >= _REMEMBERED:
            self._summaries.clear()
        summary = self._summaries[key] = self._batches.summarize(array)
        return summary

    def _read_on_device(self, interceptor: Interceptor, tensor: Any, entry: Entry) -> bool:
        if entry.device != "meta":
            self.accelerator = entry.device
        if self._sink.summaries:
            entry._summary = interceptor.summarize_on_device(tensor)
        if self._sink.values:
            entry._stored = interceptor.copy_from_device(tensor)
        return bool(entry._summary or entry._stored)
