"""A copy of a payload as it was at the call, and the reference that `Client.put` gives for one."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import msgpack

from opscope.broker import payload
from opscope.broker.limits import Limits
from opscope.broker.protocol import CHUNK_BYTES
from opscope.broker.shm.segments import Pool, Segment
from opscope.client.errors import Refused
from opscope.client.shipping.packing import Packed, SentSeparately

_keys = itertools.count()


class Snapshot:
    """A worker's changes to the arguments never reach it, so it can be sent again."""

    __slots__ = ("form", "segment", "size")

    def __init__(self, packed: Packed, limits: Limits, pool: Pool, shared: bool) -> None:
        parts = [packed.header, *packed.buffers]
        self.size = payload.size_of(parts)
        self.segment: Segment | None = None
        if self.size <= payload.inline_limit(limits) and self.size < limits.request_bytes:
            self.form: bytes = msgpack.packb(parts)
            return
        block = payload.Block(parts)
        if block.size > limits.request_bytes:
            raise Refused(
                f"{packed.label} and its data have {block.size:,} bytes, which is past "
                + limits.describe("request_bytes")
            )
        self.size, self.segment = block.size, pool.take(block.size, shared)
        block.write(self.segment.memory)
        self.form = msgpack.packb({"size": block.size, "handle": self.segment.handle})

    def chunk(self, offset: int) -> memoryview:
        assert self.segment
        return memoryview(self.segment.memory)[offset : min(offset + CHUNK_BYTES, self.size)]


class Reference(SentSeparately):
    """Stands for a value that goes to each worker once. Pass it as an argument, or as the thing to call.

    Each worker keeps its own copy, so a change that a request makes to it stays on that worker. The copies
    are freed by `release()`, when the reference is unreachable, or when its client is closed.
    """

    key: int

    def __init__(
        self, snapshot: Snapshot, packed: Packed, owner: object, forget: Callable[[int], None]
    ) -> None:
        self.key = next(_keys)
        self._label = packed.label
        self._owner = owner
        self._needs: Needs | None = {**needs_of(packed.stored, owner), self.key: snapshot}
        self._inner = packed.stored
        self._forget = weakref.finalize(self, forget, self.key)
        self._forget.atexit = False

    def release(self) -> None:
        """Frees the value everywhere. Requests that have already been submitted still get it."""
        self._needs, self._inner = None, []
        self._forget()

    def __enter__(self) -> Reference:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"<Reference to a {self._label}{'' if self._needs else ', released'}>"


Needs = dict[int, Snapshot]


def needs_of(references: Iterable[Any], owner: object) -> Needs:
    """The snapshots that a worker may fetch for `references`, by key."""
    needs: Needs = {}
    for reference in references:
        if reference._owner is not owner:
            raise ValueError(f"{reference!r} belongs to another client; `put` the value with this one")
        if (own := reference._needs) is None:
            raise ValueError(f"{reference!r} cannot be used any more; `put` the value again")
        needs |= own
    return needs
