"""Reads tensors into entries.

Nothing but its bytes proves that a tensor is unchanged: kernels, NumPy and raw pointers all write without
telling the framework. So a tensor on the host is read each time: summarised, if that takes one pass, or else
hashed, to find its earlier summary.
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
from opscope.hooks.summary import BLOCK, summarize, summarize_quickly

_REMEMBERED = 1 << 14


class Reader:
    def __init__(self, sink: Sink, note: Callable[[str], None]) -> None:
        self._sink = sink
        self._note = note
        self._summaries, self._values = sink.summaries, sink.values
        self._known: dict[Hashable, Summary] = {}
        self.accelerator: str | None = None
        """The device of the latest tensor that was not on the host."""

    def read(self, interceptor: Interceptor, tensor: Any) -> Entry:
        """An entry for `tensor` as it is now."""
        entry, data = interceptor.glance(tensor)
        if data is not None:
            if self._values:
                self._keep(entry, data)
            if self._summaries:
                entry._summary = summarize_quickly(data, entry.dtype) or self._recall(data, entry.dtype)
        elif entry.device == "cpu" or not self._read_on_device(interceptor, tensor, entry):
            self._read_array(interceptor, tensor, entry)
        return entry

    def fingerprint(self, interceptor: Interceptor, tensor: Any) -> Hashable:
        """Something that changes when `tensor` is written to."""
        entry = interceptor.describe(tensor)
        array = interceptor.host_array(tensor) if entry.device == "cpu" else None
        if array is None:
            return interceptor.version(tensor)
        return content_id(entry.dtype, _bytes_of(_as_in_memory(array, entry)))

    def _keep(self, entry: Entry, data: memoryview) -> None:
        elements = np.frombuffer(data, numpy_dtype(entry.dtype))
        entry._stored = self._sink.keep(content_id(entry.dtype, data), elements)

    def _read_array(self, interceptor: Interceptor, tensor: Any, entry: Entry) -> None:
        if not (self._values or self._summaries):
            return
        array = interceptor.host_array(tensor)
        if array is None:
            if entry.device != "meta":
                self._note(f"{interceptor.kind_of(tensor)} tensors have no summaries or values")
            return
        if self._values:
            self._keep(entry, _bytes_of(_as_in_memory(array, entry)))
        if not self._summaries:
            return
        if array.flags.c_contiguous or array.size <= BLOCK:
            data = _bytes_of(array)
            entry._summary = summarize_quickly(data, entry.dtype) or self._recall(data, entry.dtype)
        elif (in_memory := _as_in_memory(array, entry)).flags.c_contiguous:
            entry._summary = self._recall(raw_bytes(in_memory), entry.dtype, array)
        else:  # A copy to hash would cost as much as the summary.
            entry._summary = summarize(array)

    def _recall(self, data: memoryview, dtype: str, view: NDArray[Any] | None = None) -> Summary:
        """The summary of the elements in `data`, or of a `view` of them in another order."""
        key = (xxh3_128_digest(data), dtype, None if view is None else (view.shape, view.strides))
        if key not in self._known:
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            self._known[key] = summarize(np.frombuffer(data, numpy_dtype(dtype)) if view is None else view)
        return self._known[key]

    def _read_on_device(self, interceptor: Interceptor, tensor: Any, entry: Entry) -> bool:
        if entry.device != "meta":
            self.accelerator = entry.device
        if self._summaries:
            entry._summary = interceptor.summarize_on_device(tensor)
        if self._values:
            entry._stored = interceptor.copy_from_device(tensor)
        return bool(entry._summary or entry._stored)


def _as_in_memory(array: NDArray[Any], entry: Entry) -> NDArray[Any]:
    return array.transpose(memory_order(entry.strides))


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return raw_bytes(np.ascontiguousarray(array))
