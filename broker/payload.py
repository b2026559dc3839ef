"""How a client and a worker hand each other a payload: a header and its buffers, here called parts.

A small payload rides inside its message. A large one is laid out as a block, which is either in a segment or
sent in chunks. The notes that arrange this travel in PASS messages, which the broker does not open.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import Any

from opscope.broker.limits import Limits
from opscope.broker.protocol import CHUNK_BYTES

# The notes, and the outcomes in a result. They are part of the protocol: add to the end, never reorder.
EVENT, PRINTED, ASK_ROOM, ROOM, FETCH, FOUND, PULL, CHUNK, CREDIT, ASK_RING, WRITTEN, STREAM = range(12)
RETURNED, RAISED = range(2)

Parts = Sequence[Any]
ARGUMENTS = -1
"""In a FETCH or a PULL, stands for the request's own payload. Other keys are those of `put`."""
NOTE_BYTES = 1024
"""What a note costs in credit besides its content, so that a window holds a bounded number of them."""

_INLINE_BYTES = 128 << 10
_ALIGNMENT = 64
_PART_BYTES = 8
_COPY_BYTES = 128 << 20  # A copy holds the GIL, and other requests need it meanwhile.


def inline_limit(limits: Limits) -> int:
    return min(_INLINE_BYTES, limits.header_bytes // 2)


def size_of(parts: Parts) -> int:
    """An upper bound of the bytes that `parts` take inside a message."""
    return sum(map(len, parts)) + _PART_BYTES * len(parts)


class Block:
    """Parts in one stretch of memory: their count and lengths, then each at a multiple of 64 bytes."""

    def __init__(self, parts: Parts) -> None:
        table = struct.pack(f"<{len(parts) + 1}Q", len(parts), *map(len, parts))
        self._pieces: list[tuple[int, Any]] = []
        self.size = 0
        for piece in (table, *parts):
            start = _aligned(self.size)
            self._pieces.append((start, piece))
            self.size = start + len(piece)

    def write(self, memory: Any) -> None:
        with memoryview(memory) as view:
            for start, piece in self._pieces:
                for offset in range(0, len(piece), _COPY_BYTES):
                    some = memoryview(piece)[offset : offset + _COPY_BYTES]
                    view[start + offset : start + offset + len(some)] = some

    def chunks(self) -> Iterator[Any]:
        """The block's bytes in order, without laying it out. Each chunk is valid until the next."""
        pending, position = bytearray(), 0
        for start, piece in self._pieces:
            for rest in (bytes(start - position), memoryview(piece)):
                while len(pending) + len(rest) >= CHUNK_BYTES:
                    head, rest = rest[: CHUNK_BYTES - len(pending)], rest[CHUNK_BYTES - len(pending) :]
                    yield pending + head if pending else head
                    pending.clear()
                pending += rest
            position = start + len(piece)
        if pending:
            yield pending


def split(block: memoryview) -> list[memoryview]:
    """The parts of a block, as views of it."""
    count = int.from_bytes(block[:8], "little")
    end = 8 * (count + 1)
    if not count or end > len(block):
        raise ValueError("a payload's table of parts is damaged")
    parts = []
    for length in struct.unpack_from(f"<{count}Q", block, 8):
        start = _aligned(end)
        if (end := start + length) > len(block):
            raise ValueError("a payload is shorter than its table of parts says")
        parts.append(block[start:end])
    return parts


def _aligned(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT
