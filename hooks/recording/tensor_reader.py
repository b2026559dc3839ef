"""Reads tensors into entries.

Nothing but its bytes proves that a tensor is unchanged: kernels, NumPy and raw pointers all write without
telling the framework. So a tensor is read each time: summarised, if that takes one pass, or else hashed, to
find its earlier summary.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from opscope.hooks.frameworks.interceptor import Interceptor
from opscope.hooks.ops.record import Stored, Summary, TensorEntry, content_id, memory_order
from opscope.hooks.recording.pending_copies import PendingCopies
from opscope.hooks.recording.sink import Sink
from opscope.hooks.tensors import summary
from opscope.hooks.tensors.arrays import raw_bytes
from opscope.hooks.tensors.dtypes import numpy_dtype
from opscope.hooks.tensors.layout import Layout, memory_at

_REMEMBERED = 1 << 14

ReadCache = dict[int, tuple[TensorEntry, Layout]]
"""The tensors that have been read, by address, while all of them have lived and no kernel has run."""
Read = Callable[[Interceptor, Any, ReadCache, str | None, tuple[int, ...]], TensorEntry]


class Reader:
    def __init__(self, sink: Sink, note: Callable[[str], None]) -> None:
        self._sink = sink
        self._note = note
        self._summaries, self._values = sink.summaries, sink.values
        self._in_one_pass = summary.compiled() if sink.summaries else None
        self._known: dict[Hashable, Summary] = {}
        self.arrivals = PendingCopies(sink)
        self.accelerator: str | None = None
        """The device of the latest tensor that was not on the host."""

    def read(
        self,
        interceptor: Interceptor,
        tensor: Any,
        moment: ReadCache,
        producer: str | None,
        ids: tuple[int, ...],
    ) -> TensorEntry:
        """An entry for `tensor` as it is now. What was read at this `moment` is not read again."""
        entry, layout, address = interceptor.describe_fast(tensor)
        entry.producer, entry.producer_ids = producer, ids
        if layout is not None:
            if address in moment:
                _take_over(entry, layout, *moment[address])
            moment[address] = entry, layout
        if entry.device != "cpu":
            if self._read_on_device(interceptor, tensor, entry, layout):
                return entry
        elif layout is not None:
            if self._values and layout.span and entry._stored is None:
                entry._stored = self._keep(entry.dtype, memory_at(address)[: layout.span])
            if self._in_one_pass and entry._summary is None:
                entry._summary = self._in_one_pass(address, layout.walk)
        if (self._summaries and entry._summary is None) or (self._values and entry._stored is None):
            self._read_array(interceptor, tensor, entry)
        return entry

    def sped_up(self, read: Read, interceptor: Interceptor) -> Read:
        if self._values or self._in_one_pass is None:
            return read
        return interceptor.speed_up(read, self._in_one_pass)

    def _keep(self, dtype: str, data: memoryview) -> Stored:
        return self._sink.keep(content_id(dtype, data), np.frombuffer(data, numpy_dtype(dtype)))

    def _read_array(self, interceptor: Interceptor, tensor: Any, entry: TensorEntry) -> None:
        array = interceptor.host_array(tensor)
        if array is None:
            if entry.device != "meta":
                self._note(f"{interceptor.kind_of(tensor)} tensors have no summaries or values")
            return
        if self._values and entry._stored is None:
            entry._stored = self._keep(entry.dtype, bytes_in_memory(array, entry))
        if self._summaries and entry._summary is None:
            entry._summary = summary.summarize_quickly(array) or self._recall(array, entry)

    def _recall(self, array: NDArray[Any], entry: TensorEntry) -> Summary:
        in_memory = array.transpose(memory_order(entry.strides))
        if not in_memory.flags.c_contiguous:  # A copy to hash would cost as much as the summary.
            return summary.summarize(array)
        order = None if array.flags.c_contiguous else (array.shape, array.strides)
        key = xxh3_128_digest(raw_bytes(in_memory)), entry.dtype, order
        if key not in self._known:
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            self._known[key] = summary.summarize(array)
        return self._known[key]

    def _read_on_device(
        self, interceptor: Interceptor, tensor: Any, entry: TensorEntry, layout: Layout | None
    ) -> bool:
        if entry.device != "meta":
            self.accelerator = entry.device
        if self._summaries and entry._summary is None:
            entry._summary = interceptor.summarize_on_device(tensor, layout)
        if callable(entry._stored):
            self.arrivals.expect_too(entry)
        elif self._values and entry._stored is None and (wait := interceptor.copy_from_device(tensor)):
            self.arrivals.expect(entry, wait)
        return bool(entry._summary or entry._stored)


def _take_over(entry: TensorEntry, layout: Layout, earlier: TensorEntry, earlier_layout: Layout) -> None:
    """Both start at one address."""
    if entry.device == earlier.device and entry.dtype == earlier.dtype:
        if layout.walk == earlier_layout.walk:
            entry._summary = earlier._summary
        if layout.span and layout.span == earlier_layout.span:
            entry._stored = earlier._stored


def bytes_in_memory(array: NDArray[Any], entry: TensorEntry) -> memoryview:
    return raw_bytes(np.ascontiguousarray(array.transpose(memory_order(entry.strides))))
