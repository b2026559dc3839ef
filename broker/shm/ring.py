"""A stream of bytes from a worker to its client, in one segment that is written round and round.

Nothing here keeps the writer from overtaking the reader: credit does, since a ring holds one window.
"""

from __future__ import annotations

import mmap

from opscope.broker.protocol import WINDOW_BYTES

_HEAD_BYTES = 64
RING_BYTES = _HEAD_BYTES + WINDOW_BYTES


class Ring:
    """One end of it. The head says how far the writer has come, so the reader loses nothing to a crash."""

    def __init__(self, memory: mmap.mmap) -> None:
        self.position = 0
        """How many bytes this end has written, or read."""
        view = memoryview(memory)
        self._head, self._body = view[:16].cast("Q"), view[_HEAD_BYTES:RING_BYTES]

    def clear(self) -> None:
        self._head[0] = self._head[1] = 0

    def head(self) -> tuple[int, int]:
        """The writer's position, and the count that it last gave."""
        return self._head[0], self._head[1]

    def write(self, data: memoryview, count: int) -> None:
        for room in self.advance(self.position + len(data)):
            room[:], data = data[: len(room)], data[len(room) :]
        self._head[0], self._head[1] = self.position, count

    def advance(self, position: int) -> list[memoryview]:
        """Moves on to `position`, and gives the memory that lies between."""
        start, size = self.position % WINDOW_BYTES, position - self.position
        if not 0 <= size <= WINDOW_BYTES:
            raise ValueError("a worker's stream is out of step with its credit")
        self.position = position
        first = self._body[start : start + size]
        return [piece for piece in (first, self._body[: size - len(first)]) if piece]
