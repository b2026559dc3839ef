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
from opscope.hooks.arrays import raw_bytes
from opscope.hooks.dtypes import numpy_dtype
from opscope.hooks.record import Entry, Summary, content_id, memory_order
from opscope.hooks.sink import Sink
from opscope.hooks.summary import BLOCK, Batches, known, summarize

_REMEMBERED = 1 << 14


class Reader:
    def __init__(self, sink: Sink, note: Callable[[str], None]) -> None:
        self._sink = sink
        self._note = note
        self._batches = Batches()
        self._summaries, self._values = sink.summaries, sink.values
        self._known: dict[Hashable, Callable[[], Summary]] = {}
        self.accelerator: str | None = None
        """The device of the latest tensor that was not on the host."""

    def read(self, interceptor: Interceptor, tensor: Any) -> Entry:
        """An entry for `tensor` as it is now."""
        entry = interceptor.describe(tensor)
        if entry.device != "cpu" and self._read_on_device(interceptor, tensor, entry):
            return entry
        if self._values or self._summaries:
            data = interceptor.host_bytes(tensor, entry)
            if data is None:
                self._read_scattered(interceptor, tensor, entry)
            else:
                self._read_in_order(entry, data, self._values)
        return entry

    def fingerprint(self, interceptor: Interceptor, tensor: Any) -> Hashable:
        """Something that changes when `tensor` is written to."""
        entry = interceptor.describe(tensor)
        array = interceptor.host_array(tensor) if entry.device == "cpu" else None
        if array is None:
            return interceptor.version(tensor)
        return content_id(entry.dtype, _bytes_of(array.transpose(memory_order(entry.strides))))

    def finish(self) -> None:
        """Computes the summaries that are still owed."""
        self._batches.finish()
        self._known.clear()

    def _read_in_order(self, entry: Entry, data: memoryview, keep: bool) -> None:
        content = content_id(entry.dtype, data)
        if keep:
            entry._stored = self._sink.keep(content, np.frombuffer(data, numpy_dtype(entry.dtype)))
        if self._summaries:
            summary = self._known.get(content)
            entry._summary = summary or self._remember(content, self._batches.summarize(data, entry.dtype))

    def _read_scattered(self, interceptor: Interceptor, tensor: Any, entry: Entry) -> None:
        array = interceptor.host_array(tensor)
        if array is None:
            if entry.device != "meta":
                self._note(f"{interceptor.kind_of(tensor)} tensors have no summaries or values")
            return
        if array.flags.c_contiguous:
            self._read_in_order(entry, _bytes_of(array), self._values)
            return
        is_small, content = array.size <= BLOCK, None
        if self._values or not is_small:
            elements = array.transpose(memory_order(entry.strides))
            if self._values or elements.flags.c_contiguous:  # Else the copy would cost as much as a summary.
                data = _bytes_of(elements)
                content = content_id(entry.dtype, data)
                if self._values:
                    entry._stored = self._sink.keep(content, np.frombuffer(data, array.dtype))
        if not self._summaries:
            return
        if is_small:
            self._read_in_order(entry, _bytes_of(array), keep=False)
        elif content is None:
            entry._summary = known(summarize(array))
        else:
            key = (content, entry.shape, entry.strides)
            entry._summary = self._known.get(key) or self._remember(key, known(summarize(array)))

    def _remember(self, key: Hashable, summary: Callable[[], Summary]) -> Callable[[], Summary]:
        if len(self._known) >= _REMEMBERED:
            self._known.clear()
        self._known[key] = summary
        return summary

    def _read_on_device(self, interceptor: Interceptor, tensor: Any, entry: Entry) -> bool:
        if entry.device != "meta":
            self.accelerator = entry.device
        if self._summaries:
            entry._summary = interceptor.summarize_on_device(tensor)
        if self._values:
            entry._stored = interceptor.copy_from_device(tensor)
        return bool(entry._summary or entry._stored)


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return raw_bytes(np.ascontiguousarray(array))
