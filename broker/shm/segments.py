"""Pooled shared memory.

Every segment belongs to a client, which lends it to a worker for one request: to read arguments from, or to
write a result into. So a worker's death takes no result with it, and the broker has nothing to clean up.

A segment is a `memfd`, which the worker opens through /proc. It has no name in /dev/shm, does not count
against that folder's size, and is freed by the kernel with the last process that has it. Where that cannot
work, a segment is private memory without a handle, and its bytes travel in chunks.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

from opscope.broker.shm import memfd

_MOST_SHARED = 96  # Each takes two descriptors, and many systems allow a process only 1,024.
_IDLE_SECONDS = 5.0
_IDLE_BYTES = 2 << 30
_SMALLEST = 1 << 18

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


class Segment:
    handle: tuple[int, int, str] | None = None
    """The owner's pid, its descriptor, and a secret name that proves that the two are still this segment."""

    def __init__(self, capacity: int, shared: bool) -> None:
        self.idle_since = 0.0
        if shared:
            with contextlib.suppress(OSError):
                self.memory = self._share(capacity)
                return
        self.memory = private_memory(capacity)

    def _share(self, capacity: int) -> mmap.mmap:
        name = f"opscope-{os.urandom(16).hex()}"
        descriptor = memfd.create(name)
        close = weakref.finalize(self, os.close, descriptor)
        close.atexit = False
        memfd.fix_size(descriptor, capacity)
        memory = mmap.mmap(descriptor, capacity)
        self.handle = os.getpid(), descriptor, name
        return memory


def private_memory(size: int) -> mmap.mmap:
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size:,} bytes for a transfer: {error.strerror}") from None
    with contextlib.suppress(OSError, AttributeError):
        memory.madvise(mmap.MADV_HUGEPAGE)  # Filling it is then several times quicker.
    return memory


def watched_view(memory: mmap.mmap, size: int) -> tuple[memoryview, Any]:
    """A view of `memory`, and an object that lives exactly as long as anything made from that view."""
    anchor = (ctypes.c_char * len(memory)).from_buffer(memory)
    return memoryview(anchor).cast("B")[:size], anchor


class Pool:
    """A client's segments. Their pages stay mapped between requests, which is what makes them fast."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A signal's handler may send a request.
        self._idle: list[Segment] = []
        self._returned: deque[Segment] = deque()  # A finalizer may run anywhere, so it must not lock.
        self._shared: weakref.WeakSet[Segment] = weakref.WeakSet()
        self._lent: weakref.WeakSet[Segment] = weakref.WeakSet()

    def take(self, size: int, shared: bool) -> Segment:
        """A segment that the caller gives back, lends out or drops."""
        step = max(_SMALLEST, 1 << max(0, size.bit_length() - 3))
        capacity = (size // step + 1) * step
        with self._lock:
            self._collect()
            for segment in reversed(self._idle):
                if size <= len(segment.memory) <= 2 * capacity and bool(segment.handle) >= shared:
                    self._idle.remove(segment)
                    return segment
            if len(self._shared) >= _MOST_SHARED:
                self._idle.clear()
            segment = Segment(capacity, shared and len(self._shared) < _MOST_SHARED)
            if segment.handle:
                self._shared.add(segment)
            return segment

    def give_back(self, segment: Segment) -> None:
        """Only when no worker can touch it any more. Otherwise, drop it."""
        segment.idle_since = time.monotonic()
        self._returned.append(segment)

    def lend(self, segment: Segment, size: int) -> memoryview:
        """The first `size` bytes, for the caller to keep. The segment returns when they are unreachable."""
        with self._lock:
            self._collect()
            crowded = segment.handle and len(self._lent) >= _MOST_SHARED // 2
            if segment.handle and not crowded:
                self._lent.add(segment)
        if crowded:
            copy = memoryview(private_memory(size))
            copy[:] = memoryview(segment.memory)[:size]
            self.give_back(segment)
            return copy
        view, anchor = watched_view(segment.memory, size)
        weakref.finalize(anchor, self._unlend, segment, _forks).atexit = False
        return view

    def trim(self, everything: bool = False) -> None:
        """Frees the segments that have not been needed lately."""
        if self._idle or self._returned:
            with self._lock:
                self._collect()
                oldest = time.monotonic() - _IDLE_SECONDS
                self._idle = [] if everything else [s for s in self._idle if s.idle_since > oldest]

    def _unlend(self, segment: Segment, forks: int) -> None:
        if forks == _forks:  # Otherwise a child may still hold the result, and shares its memory.
            self.give_back(segment)

    def _collect(self) -> None:
        while self._returned:
            self._idle.append(self._returned.popleft())
            self._lent.discard(self._idle[-1])
        while sum(len(segment.memory) for segment in self._idle) > _IDLE_BYTES:
            del self._idle[0]


class Mappings:
    """A worker's view of its clients' segments, kept for as long as they are in use."""

    def __init__(self) -> None:
        self._open: dict[tuple[int, str], tuple[mmap.mmap, float]] = {}

    def open(self, client: int, handle: Sequence[Any], size: int, private: bool = False) -> mmap.mmap | None:
        """None if the segment cannot be reached from here, or is not what `handle` claims.

        With `private`, writes do not reach the client.
        """
        pid, number, name = handle
        known = None if private else self._open.pop((client, name), None)
        memory = known[0] if known else _map(int(pid), int(number), name, private)
        if memory is None or len(memory) < size:
            return None
        if not private:
            self._open[client, name] = memory, time.monotonic()
            # The client may have dropped them, and then only these mappings keep their memory.
            while len(self._open) > _MOST_SHARED or sum(len(m) for m, _ in self._open.values()) > _IDLE_BYTES:
                del self._open[next(iter(self._open))]
        return memory

    def trim(self, client: int | None = None) -> None:
        """Lets go of the segments of a client that has left, and of those that have not been used lately."""
        if self._open:
            oldest = time.monotonic() - _IDLE_SECONDS
            self._open = {key: use for key, use in self._open.items() if key[0] != client and use[1] > oldest}


def _map(pid: int, number: int, name: str, private: bool) -> mmap.mmap | None:
    path, expected = f"/proc/{pid}/fd/{number}", f"/memfd:{name} (deleted)"
    try:
        if not name.startswith("opscope-") or os.readlink(path) != expected:
            return None
        with open(path, "r+b", buffering=0) as file:
            # The descriptor may have been reused between the look and the open.
            if os.readlink(f"/proc/self/fd/{file.fileno()}") != expected:
                return None
            if not memfd.has_fixed_size(file.fileno()):
                return None
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY if private else mmap.ACCESS_WRITE)
    except (OSError, ValueError):
        return None
