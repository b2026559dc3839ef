"""Reads tensors into entries.

Nothing but its bytes proves that a tensor is unchanged: kernels, NumPy and raw pointers all write without
telling the framework. So a tensor is read each time: summarised, if that takes one pass, or else hashed, to
find its earlier summary.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from opscope.hooks.frameworks.reader import TensorReader, Unreadable
from opscope.hooks.ops.record import NO_STORAGE, StoredValue, TensorEntry, content_id
from opscope.hooks.recording.pending_copies import PendingCopies
from opscope.hooks.recording.sink import Sink
from opscope.hooks.tensors import summary
from opscope.hooks.tensors.arrays import raw_bytes
from opscope.hooks.tensors.dtypes import numpy_dtype
from opscope.hooks.tensors.layout import Layout, memory_at, memory_order
from opscope.hooks.tensors.summary import Summary

_REMEMBERED = 1 << 14
_new = object.__new__

ReadCache = dict[int, tuple[TensorEntry, Layout]]
"""The tensors that have been read, by address, while all of them have lived and no kernel has run."""


class EntryMaker:
    def __init__(self, sink: Sink, note: Callable[[str], None], summaries: bool, values: bool) -> None:
        self._sink = sink
        self._note = note
        self._summaries, self._values = summaries, values
        self._in_one_pass = summary.compiled() if summaries else None
        self._known: dict[Hashable, Summary] = {}
        self.pending_copies = PendingCopies(sink)
        self.accelerators: dict[str, None] = {}
        """The devices of the tensors that were not on the host, in the order of their first use."""

    def read(
        self,
        reader: TensorReader,
        tensor: Any,
        cache: ReadCache,
        producer: str | None,
        ids: tuple[int, ...],
    ) -> TensorEntry:
        """An entry for `tensor` as it is now. What is in `cache` is not read again."""
        place = reader.locate(tensor)
        if place is None:
            if part := reader.local_part(tensor):
                # Not through the cache: a wrapper's op may run kernels where a plain one gives a view.
                entry = self.read(reader, part[0], {}, producer, ids)
                entry.requires_grad, entry.sharding = tensor.requires_grad, part[1]
                return entry
            layout, entry = None, reader.tensors.describe(tensor)
            entry.producer, entry.producer_ids = producer, ids
        else:
            layout, address, device, requires_grad = place
            entry = _new(TensorEntry)  # The constructor is slow, and this runs for every tensor.
            entry.shape, entry.strides, entry.dtype, walk, span = layout
            entry.device, entry.requires_grad = device, requires_grad
            entry.producer, entry.producer_ids = producer, ids
            entry.summary_source = entry.value_source = entry.sharding = None
            if address in cache:
                _reuse(entry, layout, *cache[address])
            cache[address] = entry, layout
            if device == "cpu":
                if self._in_one_pass and entry.summary_source is None:
                    entry.summary_source = self._in_one_pass(address, walk)
                if self._values:
                    if span and entry.value_source is None:
                        entry.value_source = self._keep(entry.dtype, memory_at(address)[:span])
                elif entry.summary_source is not None:
                    return entry
        if entry.device != "cpu":
            self._read_on_device(reader, tensor, entry, layout)
        if (self._summaries and entry.summary_source is None) or (
            self._values and entry.value_source is None
        ):
            self._read_array(reader, tensor, entry)
        if entry.device != "cpu" and (entry.summary_source or not self._summaries):  # A fake tensor has none.
            self.accelerators[entry.device] = None
        return entry

    def _keep(self, dtype: str, data: memoryview) -> StoredValue:
        return self._sink.keep(content_id(dtype, data), np.frombuffer(data, numpy_dtype(dtype)))

    def _read_array(self, reader: TensorReader, tensor: Any, entry: TensorEntry) -> None:
        try:
            array = reader.host_array(tensor)
        except Unreadable as sort:
            if entry.device != NO_STORAGE:
                self._note(f"{sort} tensors have no summaries or values")
            return
        if self._values and entry.value_source is None:
            entry.value_source = self._keep(entry.dtype, bytes_in_memory(array, entry))
        if self._summaries and entry.summary_source is None:
            entry.summary_source = summary.summarize_quickly(array) or self._recall(array, entry)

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
        self, reader: TensorReader, tensor: Any, entry: TensorEntry, layout: Layout | None
    ) -> None:
        if self._values and entry.value_is_pending:
            self.pending_copies.expect_too(entry)
        elif self._values and entry.value_source is None and (wait := reader.copy_from_device(tensor)):
            self.pending_copies.expect(entry, wait)
        if not self._summaries or entry.summary_source is not None:
            return
        if not (self._values and self._sink.waits):
            entry.summary_source = reader.summarize_on_device(tensor, layout)
        elif (value := entry.value) is not None:  # It comes to the host anyway, so the device has no say.
            entry.summary_source = summary.summarize(value)


class _LendingEntryMaker(EntryMaker):
    """For a sink that `borrows`."""

    def __init__(self, sink: Sink, note: Callable[[str], None]) -> None:
        super().__init__(sink, note, sink.summaries, values=False)
        self._copier = EntryMaker(sink, note, summaries=False, values=True)

    def read(
        self, reader: TensorReader, tensor: Any, cache: ReadCache, producer: str | None, ids: tuple[int, ...]
    ) -> TensorEntry:
        entry = super().read(reader, tensor, cache, producer, ids)
        entry.value_source = partial(self._copy, reader, tensor)
        return entry

    def _copy(self, reader: TensorReader, tensor: Any) -> StoredValue | None:
        with reader.bypass():
            stored = self._copier.read(reader, tensor, {}, None, ()).stored_value()
        self._copier.pending_copies.finish()
        return stored


def entry_maker(sink: Sink, note: Callable[[str], None]) -> EntryMaker:
    if sink.borrows:
        return _LendingEntryMaker(sink, note)
    return EntryMaker(sink, note, sink.summaries, sink.values)


def _reuse(entry: TensorEntry, layout: Layout, earlier: TensorEntry, earlier_layout: Layout) -> None:
    """Both start at one address."""
    if entry.device == earlier.device and entry.dtype == earlier.dtype:
        if layout.walk == earlier_layout.walk:
            entry.summary_source = earlier.summary_source
        if layout.span and layout.span == earlier_layout.span:
            entry.value_source = earlier.value_source


def bytes_in_memory(array: NDArray[Any], entry: TensorEntry) -> memoryview:
    return raw_bytes(np.ascontiguousarray(array.transpose(memory_order(entry.strides))))
