"""Reads tensors into entries.

Nothing but its bytes proves that a tensor is unchanged: kernels, NumPy and raw pointers all write without
telling the framework. So a tensor on the host is hashed each time, and the hash finds its earlier summary.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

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
        entry, data = interceptor.glance(tensor)
        if data is not None:
            if self._values:
                self._keep(entry, data)
            if self._summaries:
                self._summarize(entry, data)
        elif entry.device == "cpu" or not self._read_on_device(interceptor, tensor, entry):
            self._read_array(interceptor, tensor, entry)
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

    def _keep(self, entry: Entry, data: memoryview) -> None:
        elements = np.frombuffer(data, numpy_dtype(entry.dtype))
        entry._stored = self._sink.keep(content_id(entry.dtype, data), elements)

    def _summarize(self, entry: Entry, data: memoryview) -> None:
        """`data` is in row-major order."""
        key = entry._stored.id if entry._stored else (xxh3_128_digest(data), entry.dtype)
        entry._summary = self._known.get(key) or self._remember(
            key, self._batches.summarize(data, entry.dtype)
        )

    def _read_array(self, interceptor: Interceptor, tensor: Any, entry: Entry) -> None:
        if not (self._values or self._summaries):
            return
        array = interceptor.host_array(tensor)
        if array is None:
            if entry.device != "meta":
                self._note(f"{interceptor.kind_of(tensor)} tensors have no summaries or values")
            return
        in_order = array.flags.c_contiguous
        if self._summaries and not in_order:
            self._summarize_out_of_order(entry, array)
        if self._values:
            self._keep(entry, _bytes_of(array.transpose(memory_order(entry.strides))))
        if self._summaries and in_order:
            self._summarize(entry, raw_bytes(array))

    def _summarize_out_of_order(self, entry: Entry, array: NDArray[Any]) -> None:
        if array.size <= BLOCK:
            self._summarize(entry, _bytes_of(array))
            return
        elements = array.transpose(memory_order(entry.strides))
        if elements.flags.c_contiguous:
            key = (xxh3_128_digest(raw_bytes(elements)), entry.dtype, entry.shape, entry.strides)
            entry._summary = self._known.get(key) or self._remember(key, known(summarize(array)))
        else:  # A copy to hash would cost as much as the summary.
            entry._summary = known(summarize(array))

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
