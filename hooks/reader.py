"""Reads tensors into entries.

Nothing but its bytes proves that a tensor is unchanged: kernels, NumPy and raw pointers all write without
telling the framework. So a tensor is read each time: summarised, if that takes one pass, or else hashed, to
find its earlier summary.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from opscope.hooks import summary
from opscope.hooks.adapters.interceptor import Interceptor
from opscope.hooks.arrays import raw_bytes
from opscope.hooks.dtypes import numpy_dtype
from opscope.hooks.layout import Layout, memory_at
from opscope.hooks.record import Entry, Stored, Summary, content_id, memory_order
from opscope.hooks.sink import Sink

_REMEMBERED = 1 << 14
_MOST_UNDER_WAY = 256 << 20
"""The bytes that may be on their way from a device. Beyond that, the host waits for the oldest."""

Moment = dict[int, tuple[Entry, Layout]]
"""The tensors that have been read, by address, while all of them have lived and no kernel has run."""
Read = Callable[[Interceptor, Any, Moment, str | None, tuple[int, ...]], Entry]


class Fingerprint(NamedTuple):
    """What changes when a tensor is written to."""

    known: Hashable
    on_device: Callable[[], bytes | None] | None = None


class Reader:
    def __init__(self, sink: Sink, note: Callable[[str], None]) -> None:
        self._sink = sink
        self._note = note
        self._summaries, self._values = sink.summaries, sink.values
        self._in_one_pass = summary.compiled() if sink.summaries else None
        self._known: dict[Hashable, Summary] = {}
        self._under_way: deque[tuple[Entry, int]] = deque()
        self._bytes_under_way = 0
        self.accelerator: str | None = None
        """The device of the latest tensor that was not on the host."""

    def read(
        self,
        interceptor: Interceptor,
        tensor: Any,
        moment: Moment,
        producer: str | None,
        ids: tuple[int, ...],
    ) -> Entry:
        """An entry for `tensor` as it is now. What was read at this `moment` is not read again."""
        entry, layout, address = interceptor.glance(tensor)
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
                entry._stored = _keep(self._sink, entry.dtype, memory_at(address)[: layout.span])
            if self._in_one_pass and entry._summary is None:
                entry._summary = self._in_one_pass(address, layout.walk)
        if (self._summaries and entry._summary is None) or (self._values and entry._stored is None):
            self._read_array(interceptor, tensor, entry)
        return entry

    def sped_up(self, read: Read, interceptor: Interceptor) -> Read:
        return (
            interceptor.speed_up(read, self._in_one_pass) if self._in_one_pass and not self._values else read
        )

    def fingerprint(self, interceptor: Interceptor, tensor: Any) -> Fingerprint:
        entry, layout, _ = interceptor.glance(tensor)
        if entry.device != "cpu":
            later = interceptor.summarize_on_device(tensor, layout) if self._summaries else None
            return Fingerprint(interceptor.version(tensor), later)
        if (array := interceptor.host_array(tensor)) is None:
            return Fingerprint(interceptor.version(tensor))
        return Fingerprint(content_id(entry.dtype, _bytes_in_memory(array, entry)))

    def has_changed(
        self, interceptor: Interceptor, tensor: Any, before: Fingerprint, is_likely: bool
    ) -> bool:
        """Only a wait for the device shows a write through a pointer. It is made where one `is_likely`."""
        if before.on_device and not (is_likely or self._sink.waits):
            return interceptor.version(tensor) != before.known
        now = self.fingerprint(interceptor, tensor)
        if now.known != before.known:
            return True
        return bool(before.on_device and now.on_device and before.on_device() != now.on_device())

    def finish(self) -> None:
        """Takes in the values that are still on their way."""
        self._take_in(beyond=-1)

    def _read_array(self, interceptor: Interceptor, tensor: Any, entry: Entry) -> None:
        array = interceptor.host_array(tensor)
        if array is None:
            if entry.device != "meta":
                self._note(f"{interceptor.kind_of(tensor)} tensors have no summaries or values")
            return
        if self._values and entry._stored is None:
            entry._stored = _keep(self._sink, entry.dtype, _bytes_in_memory(array, entry))
        if self._summaries and entry._summary is None:
            entry._summary = summary.summarize_quickly(array) or self._recall(array, entry)

    def _recall(self, array: NDArray[Any], entry: Entry) -> Summary:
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
        self, interceptor: Interceptor, tensor: Any, entry: Entry, layout: Layout | None
    ) -> bool:
        if entry.device != "meta":
            self.accelerator = entry.device
        if self._summaries and entry._summary is None:
            entry._summary = interceptor.summarize_on_device(tensor, layout)
        if self._values and entry._stored is None and (wait := interceptor.copy_from_device(tensor)):
            entry._stored = cache(partial(_keep_on_arrival, self._sink, entry.dtype, wait))
            size = math.prod(entry.shape) * numpy_dtype(entry.dtype).itemsize
            self._take_in(beyond=_MOST_UNDER_WAY - size)
            self._under_way.append((entry, size))
            self._bytes_under_way += size
        elif callable(entry._stored):  # It shares another's buffer, which it must let go of too.
            self._under_way.append((entry, 0))
        return bool(entry._summary or entry._stored)

    def _take_in(self, beyond: int) -> None:
        under_way = self._under_way
        while under_way and (self._bytes_under_way > beyond or not callable(under_way[0][0]._stored)):
            entry, size = under_way.popleft()
            self._bytes_under_way -= size
            entry._arrived()


def _take_over(entry: Entry, layout: Layout, earlier: Entry, earlier_layout: Layout) -> None:
    """Both start at one address."""
    if entry.device == earlier.device and entry.dtype == earlier.dtype:
        if layout.walk == earlier_layout.walk:
            entry._summary = earlier._summary
        if layout.span and layout.span == earlier_layout.span:
            entry._stored = earlier._stored


def _keep(sink: Sink, dtype: str, data: memoryview) -> Stored:
    return sink.keep(content_id(dtype, data), np.frombuffer(data, numpy_dtype(dtype)))


def _keep_on_arrival(sink: Sink, dtype: str, wait: Callable[[], NDArray[Any]]) -> Stored | None:
    try:
        elements = wait()
    except RuntimeError:
        if sink.waits:  # So the program stops at the very op that made its device fail.
            raise
        return None
    return _keep(sink, dtype, raw_bytes(elements))


def _bytes_in_memory(array: NDArray[Any], entry: Entry) -> memoryview:
    return raw_bytes(np.ascontiguousarray(array.transpose(memory_order(entry.strides))))
