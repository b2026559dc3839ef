"""A client's side of one request: it answers the worker's notes, and turns the last message into an outcome.

Events, streamed bytes and printed text are delivered on a thread of the request's own, and credit goes back
only after that. So a slow reader slows its own job, and no other.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import msgpack

from opscope.broker import payload, protocol
from opscope.broker.limits import Limits
from opscope.broker.shm.ring import RING_BYTES, Ring
from opscope.broker.shm.segments import Pool, Segment
from opscope.client.connection.serial_executor import SerialExecutor
from opscope.client.errors import (
    DeadlineExceeded,
    NoSuchDevice,
    OpscopeError,
    Overloaded,
    RankStopped,
    Refused,
    RemoteError,
    WorkerCrashed,
)
from opscope.client.future import FutureOwner, RequestFuture, RequestInfo
from opscope.client.request import Request, RequestOptions
from opscope.client.shipping.packing import Packed
from opscope.client.shipping.snapshot import Snapshot, needs_of
from opscope.hooks.serialization.codec import decode

_ERRORS = {
    "deadline": DeadlineExceeded,
    "no_device": NoSuchDevice,
    "overloaded": Overloaded,
    "refused": Refused,
    "stopped": RankStopped,
}
_FREE_RETRIES = 3  # For uploads that were cut off. There is an end to them: the upload may be what kills.


class RequestOwner(FutureOwner, Protocol):
    """What a request needs of its client's I/O loop."""

    limits: Limits
    local: bool
    pool: Pool
    deliveries: weakref.WeakSet[SerialExecutor]

    def tell(self, id: int, note: tuple[Any, ...], data: Any = None) -> None: ...


class PendingRequest:
    sent = withdrawn = False
    delivery: SerialExecutor | None = None

    _future: RequestFuture | None = None
    _room: Segment | None = None
    _room_size = _filled = 0
    _ring: tuple[Ring, Segment] | None = None
    _uploading = False
    _free_retries = _FREE_RETRIES
    _chunk_credit = _delivery_credit = _lost_runs = 0

    def __init__(
        self, owner: RequestOwner, id: int, request: Request, packed: Packed, options: RequestOptions,
        shared: Snapshot | None = None,
    ) -> None:  # fmt: skip
        """The ranks of a gang have one `shared` copy of the arguments."""
        self.id = id
        self.needs = needs_of(packed.stored, owner) if packed.stored else {}
        self._references = packed.stored  # So that none is freed for being unreachable.
        self._owner = owner
        selector, timeout, self._retries, fresh, _ = options
        self._on_event, self._on_stream = request.on_event, request.on_stream
        self._on_retry = request.on_retry
        copy = shared or Snapshot(packed, owner.limits, owner.pool, owner.local)
        self._arguments, self._shares_arguments = copy, shared is not None
        fields = id, packed.label, selector, timeout, fresh, copy.size, copy.form
        self.submission: tuple[Any, ...] = (protocol.SUBMIT, *fields)
        """Empty for a rank that another submits."""

    @property
    def future(self) -> RequestFuture:
        """Made on first use, by any thread. A blocking call that is answered at once needs none."""
        future: RequestFuture = self._future or vars(self).setdefault(
            "_future", RequestFuture(self.id, self._owner)
        )
        return future

    @future.setter
    def future(self, future: RequestFuture) -> None:
        self._future = future

    def leave_cluster(self) -> None:
        """Called when the request is no longer pending."""
        if self._future or self.withdrawn:
            self.future.leave_cluster(cancelled=self.withdrawn)

    def hear(self, note: list[Any], data: memoryview | None) -> None:
        """Handles a note from the worker."""
        kind = note[0]
        if kind == payload.EVENT:
            form = note[1]
            size = payload.size_of(form) if type(form) is list else form
            self._deliver(partial(self._take_event, self._parts(form)), size)
        elif kind == payload.PRINTED:
            self._deliver(partial(_print, *note[1:]), len(note[2]))
        elif kind == payload.WRITTEN and self._ring:
            self._deliver_stream(self._ring[0].advance(note[1]), note[2])
        elif kind == payload.STREAM and data:
            self._deliver_stream([data], note[1])
        elif kind == payload.ASK_RING:
            segment = self._owner.pool.take(RING_BYTES, self._owner.local)
            self._ring = Ring(segment.memory), segment
            self._ring[0].clear()
            self._owner.tell(self.id, (payload.ROOM, segment.handle))
        elif kind == payload.ASK_ROOM:
            if not 0 < note[1] <= self._owner.limits.request_bytes:
                raise ValueError("a worker asked for more room than a result may take")
            self._room = self._owner.pool.take(note[1], self._owner.local)
            self._room_size, self._filled = note[1], 0
            self._owner.tell(self.id, (payload.ROOM, self._room.handle))
        elif kind == payload.CHUNK and self._room and data:
            self._room.memory[self._filled : self._filled + len(data)] = data
            self._filled += len(data)
            self._chunk_credit = self._repay(self._chunk_credit, len(data))
        elif kind == payload.FETCH:
            self._owner.tell(self.id, (payload.FOUND, self.needs[note[1]].form))
        elif kind == payload.PULL:
            _, key, offset = note
            snapshot = self._arguments if key == payload.ARGUMENTS else self.needs[key]
            # Until the last chunk has left here, the job is certain not to have started.
            self._uploading = key == payload.ARGUMENTS and offset + protocol.CHUNK_BYTES < snapshot.size
            self._owner.tell(self.id, (payload.CHUNK,), snapshot.chunk(offset))

    def outcome(self, answer: bytes) -> Any:
        """What the job returned. Raises what it raised."""
        outcome, form, kept = msgpack.unpackb(answer)
        if (segment := self._arguments.segment) and not kept and not self._shares_arguments:
            self._owner.pool.give_back(segment)
        if outcome == payload.RAISED:
            raise RemoteError(*form)
        header, *buffers = self._parts(form)
        return decode(header, buffers)

    def may_retry(self, crashed: bool) -> bool:
        """Spends one retry, if there is one, after the request's worker or broker was lost."""
        if crashed and self._uploading and self._free_retries:
            self._free_retries -= 1
        elif self._retries:
            self._retries -= 1
        else:
            return False
        self._room = self._ring = None
        self._uploading = self.sent = self.future._started = False
        if self._on_retry:
            self._deliver(self._on_retry, 0)
        # The rerun has a window of its own. What is owed to the lost run would let it overwrite its ring.
        self._lost_runs, self._chunk_credit = self._lost_runs + 1, 0
        if self.delivery:
            self.delivery.add(partial(setattr, self, "_delivery_credit", 0))
        return True

    def started(self, info: list[Any]) -> None:
        self.future.start(RequestInfo(*info))

    def finish(self, answer: bytes) -> None:
        ring = self._drain_ring()
        if self.delivery:
            if ring:
                self.delivery.add(partial(self._owner.pool.give_back, ring))
            self.delivery.add(partial(self._settle, answer))
        else:
            self._settle(answer)

    def fail(self, error: BaseException) -> None:
        self._drain_ring()  # Its worker may still be writing, so it is not used again.
        if self.delivery:
            self.delivery.add(partial(self._settle_with, error))
        else:
            self._settle_with(error)

    def _settle(self, answer: bytes) -> None:
        try:
            self.future.settle(self.outcome(answer))
        except Exception as error:
            self._settle_with(error)

    def _settle_with(self, error: BaseException) -> None:
        # A traceback of ours would tell nothing, and would keep this request's memory alive.
        self.future.settle(error=error.with_traceback(None) if isinstance(error, OpscopeError) else error)

    def _parts(self, form: Any) -> payload.Parts:
        if type(form) is list:
            return form
        room, self._room = self._room, None
        if room is None:
            raise ValueError("a worker sent a payload that it had asked no room for")
        return payload.split(self._owner.pool.lend(room, self._room_size))

    def _take_event(self, parts: payload.Parts) -> None:
        if self._on_event:
            self._on_event(decode(parts[0], parts[1:]))

    def _drain_ring(self) -> Segment | None:
        """Delivers what the worker has written without telling."""
        if self._ring is None:
            return None
        (ring, segment), self._ring = self._ring, None
        position, count = ring.head()
        try:
            self._deliver_stream(ring.advance(position), count)
        except ValueError as error:
            self.fail(error)
        return segment

    def _deliver_stream(self, pieces: list[memoryview], count: int) -> None:
        self._deliver(partial(self._take_stream, pieces, count), sum(map(len, pieces)))

    def _take_stream(self, pieces: list[memoryview], count: int) -> None:
        if self._on_stream:
            for piece in pieces:
                self._on_stream(piece, count)

    def _deliver(self, call: Callable[[], object], size: int) -> None:
        if self.delivery is None:
            self.delivery = SerialExecutor()
            self._owner.deliveries.add(self.delivery)
        self.delivery.add(partial(self._call_and_repay, call, size, self._lost_runs))

    def _call_and_repay(self, call: Callable[[], object], size: int, run: int) -> None:
        if self.future.done():
            return
        try:
            call()
        except BaseException as error:
            self._settle_with(error)
            self._owner.withdraw(self.id)
        if run == self._lost_runs:
            self._delivery_credit = self._repay(self._delivery_credit, size)

    def _repay(self, owed: int, size: int) -> int:
        """Gives what is still owed. Credit goes back in batches, two of which are less than a window."""
        owed += size + payload.NOTE_BYTES
        if owed < protocol.WINDOW_BYTES // 8:
            return owed
        self._owner.tell(self.id, (payload.CREDIT, owed))
        return 0


def error_of(cause: str, message: str, details: dict[str, Any]) -> OpscopeError:
    if cause != "crashed":
        return _ERRORS.get(cause, OpscopeError)(message)
    signal = details.get("signal") or None
    exit_code = None if signal else details.get("exit_code")
    return WorkerCrashed(message, signal, exit_code, details.get("traceback", ""))


def _print(stream: int, text: str) -> None:
    # A closed pipe, or a terminal that lacks a character, is no reason to lose the result.
    if file := sys.stderr if stream == 2 else sys.stdout:
        encoding = getattr(file, "encoding", None) or "utf-8"
        with contextlib.suppress(OSError, ValueError):
            file.write(text.encode(encoding, "backslashreplace").decode(encoding))
            file.flush()
