"""Pooled shared memory.

Every segment belongs to a client, which lends it to a worker for one request: to read arguments from, or to
write a result into. So a worker's death takes no result with it, and the broker has nothing to clean up.

A segment is a `memfd`, which the worker opens through /proc. It has no name in /dev/shm, does not count
against that folder's size, and is freed by the kernel with the last process that has it. Where that cannot
work, a segment is private memory without a handle, and its bytes travel in chunks.

The user's code only ever sees a segment through a copy-on-write mapping. So an argument or a result behaves
as private memory, across a fork too, as long as nobody writes to the segment: see `Loan`.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import time
import weakref
from collections.abc import Sequence
from typing import Any

from opscope.broker.shm import memfd

_MOST_SHARED = 80  # Each takes two descriptors, and many systems allow a process only 1,024.
_MOST_LENT = 32  # Each of these takes a third.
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


class Loan:
    """Watches a copy-on-write mapping that has been handed to the user's code."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = weakref.ref(memory)  # Whatever is made from a view of it keeps it alive.
        self._forks = _forks

    def is_over(self) -> bool:
        """Whether nothing can read the memory any more: not this process, and not a forked child."""
        return self._memory() is None and self._forks == _forks


class Pool:
    """A client's segments. Their pages stay mapped between requests, which is what makes them fast.

    It takes no lock, so any thread, finalizer or signal's handler may use it.
    """

    def __init__(self) -> None:
        self._idle: dict[Segment, float] = {}  # With the time since when. Whoever pops one has it.
        self._shared: weakref.WeakSet[Segment] = weakref.WeakSet()
        self._lent: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()

    def take(self, size: int, shared: bool) -> Segment:
        """A segment that the caller gives back, lends out or drops."""
        step = max(_SMALLEST, 1 << max(0, size.bit_length() - 3))
        capacity = (size // step + 1) * step
        for segment in reversed(self._idle.copy()):
            fits = size <= len(segment.memory) <= 2 * capacity and (segment.handle or not shared)
            if fits and self._idle.pop(segment, None) is not None:
                return segment
        if len(self._shared) >= _MOST_SHARED:
            self._idle.clear()
        segment = Segment(capacity, shared and len(self._shared) < _MOST_SHARED)
        if segment.handle:
            self._shared.add(segment)
        return segment

    def give_back(self, segment: Segment) -> None:
        """Only when no worker can touch it any more. Otherwise, drop it."""
        self._idle[segment] = time.monotonic()
        idle_bytes = 0
        for other in reversed(self._idle.copy()):
            idle_bytes += len(other.memory)
            if idle_bytes > _IDLE_BYTES:
                self._idle.pop(other, None)

    def lend(self, segment: Segment, size: int) -> memoryview:
        """The first `size` bytes, as private memory for the caller to keep. Then the segment returns."""
        if segment.handle is None:
            anchor = (ctypes.c_char * size).from_buffer(segment.memory)
            weakref.finalize(anchor, self.give_back, segment).atexit = False
            return memoryview(anchor).cast("B")
        memory = _map(*segment.handle, private=True) if len(self._lent) < _MOST_LENT else None
        if memory is None:
            copy = memoryview(private_memory(size))
            copy[:] = memoryview(segment.memory)[:size]
            self.give_back(segment)
            return copy
        self._lent.add(memory)
        weakref.finalize(memory, self._end_loan, segment, Loan(memory)).atexit = False
        return memoryview(memory)[:size]

    def trim(self, everything: bool = False) -> None:
        """Frees the segments that have not been needed lately."""
        for segment, since in self._idle.copy().items():
            if everything or since < time.monotonic() - _IDLE_SECONDS:
                self._idle.pop(segment, None)

    def _end_loan(self, segment: Segment, loan: Loan) -> None:
        if loan.is_over():
            self.give_back(segment)


class Mappings:
    """A worker's view of its clients' segments, kept for as long as they are in use."""

    def __init__(self) -> None:
        self._open: dict[tuple[int, str], tuple[mmap.mmap, float]] = {}

    def open(self, client: int, handle: Sequence[Any], size: int, private: bool = False) -> mmap.mmap | None:
        """None if the segment cannot be reached from here, or is not what `handle` claims.

        With `private`, it is a new copy-on-write mapping.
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
