"""Finds out whether a call wrote to an input, where nothing declares that it does."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from opscope.hooks.frameworks.interceptor import Interceptor
from opscope.hooks.ops.record import content_id
from opscope.hooks.recording.tensor_reader import bytes_in_memory


class Fingerprint(NamedTuple):
    known: Hashable
    """On the host a hash. On a device the framework's count of writes, which misses a raw pointer's."""
    on_device: Callable[[], bytes | None] | None = None
    """Waits for the tensor's summary."""

    @classmethod
    def of(cls, interceptor: Interceptor, tensor: Any, with_summary: bool) -> Fingerprint:
        entry, layout, _ = interceptor.describe_fast(tensor)
        if entry.device != "cpu":
            later = interceptor.summarize_on_device(tensor, layout) if with_summary else None
            return cls(interceptor.version(tensor), later)
        if (array := interceptor.host_array(tensor)) is None:
            return cls(interceptor.version(tensor))
        return cls(content_id(entry.dtype, bytes_in_memory(array, entry)))

    def has_changed(self, interceptor: Interceptor, tensor: Any, may_wait: bool) -> bool:
        now = self.of(interceptor, tensor, with_summary=may_wait and self.on_device is not None)
        if now.known != self.known:
            return True
        return bool(self.on_device and now.on_device and self.on_device() != now.on_device())
