"""Finds out whether a call wrote to an input, where nothing declares that it does."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

from opscope.hooks.frameworks.reader import TensorReader, Unreadable
from opscope.hooks.ops.record import TensorEntry, content_id
from opscope.hooks.recording.entries import bytes_in_memory


class TensorState(NamedTuple):
    """Enough of a tensor to tell later whether it has changed."""

    digest: Hashable
    """On the host a hash. On a device the framework's count of writes, which misses a raw pointer's."""
    on_device: Callable[[], object] | None = None
    """Waits for the tensor's summary, or gives the hash of a copy."""

    @classmethod
    def of(cls, reader: TensorReader, tensor: Any, with_summary: bool) -> TensorState:
        entry = reader.tensors.describe(tensor)
        if entry.device == "cpu":
            return cls(_hash(reader, tensor, entry) or reader.write_count(tensor))
        later: Callable[[], object] | None = None
        if with_summary:
            place = reader.locate(tensor)
            later = reader.summarize_on_device(tensor, place and place[0])
            if later is None:
                later = partial(str, _hash(reader, tensor, entry))
        return cls(reader.write_count(tensor), later)

    def has_changed(self, reader: TensorReader, tensor: Any, may_wait: bool) -> bool:
        now = self.of(reader, tensor, with_summary=may_wait and self.on_device is not None)
        if now.digest != self.digest:
            return True
        return bool(self.on_device and now.on_device and self.on_device() != now.on_device())


def _hash(reader: TensorReader, tensor: Any, entry: TensorEntry) -> str | None:
    try:
        return content_id(entry.dtype, bytes_in_memory(reader.host_array(tensor), entry))
    except Unreadable:
        return None
