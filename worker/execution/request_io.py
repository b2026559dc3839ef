"""A worker's side of one request: it fetches large payloads, and sends output under the client's credit."""

from __future__ import annotations

import math
import mmap
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import msgpack

from opscope.broker import payload, protocol
from opscope.broker.payload import Block, Parts
from opscope.broker.shm.ring import RING_BYTES, Ring
from opscope.broker.shm.segments import Loan, Mappings, private_memory
from opscope.broker.transport.connection import Connection, Lost, Rejected
from opscope.hooks.serialization.codec import Encoded

_PRINTED_CHARACTERS = 1 << 14
_WAIT_SECONDS = 0.5
_FLUSH_SECONDS, _FLUSH_SHARE = 0.2, 0.05
_UNTOLD_BYTES, _UNTOLD_SECONDS = protocol.WINDOW_BYTES // 2, 0.04


class Abandoned(BaseException):
    """Nobody waits for the request any more. Not an `Exception`, so that the job is unlikely to catch it."""


class RequestIO:
    """Any thread of the job may use it, one at a time."""

    _credit = protocol.WINDOW_BYTES
    _flush_since = -math.inf  # The time for flushes has been saved up since then.
    _abandoned = _ended = _streaming = _last = False
    _arguments: Loan | None = None
    _ring: Ring | None = None
    _told, _told_at = 0, -math.inf  # The ring's position that the client last heard of.

    def __init__(
        self, connection: Connection, mappings: Mappings, ticket: int, client: int,
        defer: Callable[[list[Any]], None],
    ) -> None:  # fmt: skip
        """`defer` takes the messages that arrive meanwhile and are not about this request."""
        self._connection = connection
        self._mappings = mappings
        self._ticket = ticket
        self._client = client
        self._defer = defer
        self._lock = threading.RLock()
        self._pid = os.getpid()

    def arguments(self, packed: bytes, key: int = payload.ARGUMENTS) -> tuple[bytes, Parts]:
        """A payload's header, and its buffers, which are writable."""
        if type(form := msgpack.unpackb(packed)) is list:
            return form[0], [*map(bytearray, form[1:])]
        header, *buffers = self._take(key, form)
        return bytes(header), buffers

    def fetch(self, key: int) -> tuple[bytes, Parts]:
        """The payload of a value that the client has `put`."""
        with self._lock:
            self._tell(payload.FETCH, key)
            return self.arguments(self._await(payload.FOUND)[1], key)

    def emit(self, event: Encoded) -> None:
        with self._lock:
            if self._open():
                header, buffers = event
                parts = [header, *buffers]
                self._await_credit()
                self._tell(payload.EVENT, self._hand_over(parts, "an event"))
                # Only now: this comes back once the event has been read, which its chunks must not wait for.
                self._credit -= payload.size_of(parts) + payload.NOTE_BYTES
                self._flush()

    def stream(self, data: memoryview, count: int) -> None:
        with self._lock:
            if not self._open():
                return
            if not self._streaming and self._connection.local:
                self._tell(payload.ASK_RING)
                memory = self._map(self._await(payload.ROOM)[1], RING_BYTES)
                self._ring = None if memory is None else Ring(memory)
            self._streaming = True
            pieces = [
                data[at : at + protocol.CHUNK_BYTES] for at in range(0, len(data), protocol.CHUNK_BYTES)
            ]
            if self._ring:
                self._fill(self._ring, pieces, count)
            elif pieces:
                for piece in pieces:
                    self._spend(len(piece))
                    self._tell(payload.STREAM, count, data=piece)
                self._flush()

    def printed(self, stream: int, text: str) -> None:
        step = min(_PRINTED_CHARACTERS, self._connection.limits.header_bytes // 16)
        with self._lock:
            for start in range(0, len(text) if self._open() else 0, step):
                piece = protocol.text(text[start : start + step])
                self._spend(len(piece))
                self._tell(payload.PRINTED, stream, piece)
                self._flush()

    def hand_over_result(self, result: Encoded) -> Any:
        """The form in which the client gets `result`."""
        header, buffers = result
        with self._lock:
            return self._hand_over([header, *buffers], "the result", last=True)

    def outlast_other_ranks(self) -> None:
        """Waits until the gang's other ranks have ended. That does not count against the timeout."""
        with self._lock:
            self._send((protocol.CLOCK, self._ticket, False))
            while not self._last:
                self._receive(_WAIT_SECONDS)

    def end(self, outcome: int, form: Any, retire: bool) -> None:
        """Sends the request's last message. After it, the connection is the request loop's again."""
        with self._lock:
            self._ended, self._ring = True, None
            kept = self._arguments is not None and not self._arguments.is_over()
            answer = self._connection.pack((outcome, form, kept))
            self._connection.send((protocol.RESULT, self._ticket, retire or self._abandoned, answer))

    def _open(self) -> bool:
        """A thread may outlive its job, and a forked child has the socket without being able to use it."""
        return not self._ended and os.getpid() == self._pid

    def _take(self, key: int, form: dict[str, Any]) -> Parts:
        size, handle = form["size"], form["handle"]
        if not 0 < size <= self._connection.limits.request_bytes:
            raise ValueError(
                f"the request's size is past {self._connection.limits.describe('request_bytes')}"
            )
        if (memory := self._map(handle, size, private=True)) is None:
            return payload.split(self._pull(key, size))
        if key == payload.ARGUMENTS:
            self._arguments = Loan(memory)
        return payload.split(memoryview(memory)[:size])

    def _map(self, handle: Any, size: int, private: bool = False) -> mmap.mmap | None:
        reachable = handle and self._connection.local
        return self._mappings.open(self._client, handle, size, private) if reachable else None

    def _pull(self, key: int, size: int) -> memoryview:
        view = memoryview(private_memory(size))
        self._send((protocol.CLOCK, self._ticket, False))
        asked = received = 0
        while received < size:
            while asked < size and asked - received < protocol.WINDOW_BYTES:
                self._tell(payload.PULL, key, asked)
                asked += protocol.CHUNK_BYTES
            data = self._await(payload.CHUNK)[-1]
            view[received : received + len(data)] = data
            received += len(data)
        self._send((protocol.CLOCK, self._ticket, True))
        return view

    def _hand_over(self, parts: Parts, name: str, last: bool = False) -> Any:
        limits = self._connection.limits
        if payload.size_of(parts) <= payload.inline_limit(limits):
            return parts
        block = Block(parts)
        if block.size > limits.request_bytes:
            raise ValueError(f"{name} has {block.size:,} bytes, past {limits.describe('request_bytes')}")
        if last:
            self._send((protocol.CLOCK, self._ticket, False))
        self._tell(payload.ASK_ROOM, block.size)
        if (memory := self._map(self._await(payload.ROOM)[1], block.size)) is not None:
            block.write(memory)
        else:
            for chunk in block.chunks():
                self._spend(len(chunk))
                self._tell(payload.CHUNK, data=chunk)
        return payload.size_of(parts)

    def _fill(self, ring: Ring, pieces: list[memoryview], count: int) -> None:
        """The client is told seldom and not waited for, since it finds the rest when the request ends."""
        for piece in pieces:
            self._await_credit(len(piece))
            self._credit -= len(piece)
            ring.write(piece, count)
            if ring.position - self._told >= _UNTOLD_BYTES:
                self._tell_written(ring, count)
        if ring.position > self._told and time.monotonic() - self._told_at >= _UNTOLD_SECONDS:
            self._tell_written(ring, count)

    def _tell_written(self, ring: Ring, count: int) -> None:
        self._credit -= payload.NOTE_BYTES
        self._told, self._told_at = ring.position, time.monotonic()
        self._tell(payload.WRITTEN, ring.position, count)

    def _await_credit(self, least: int = 1) -> None:
        while self._credit < least:
            self._await(payload.CREDIT)

    def _spend(self, size: int) -> None:
        self._await_credit()
        self._credit -= size + payload.NOTE_BYTES

    def _tell(self, *note: Any, data: Any = None) -> None:
        self._send((protocol.PASS, self._ticket, self._connection.pack(note)), data)

    def _send(self, message: tuple[Any, ...], data: Any = None) -> None:
        if self._abandoned:
            raise Abandoned
        try:
            self._connection.send(message, data)
        except (Lost, Rejected):
            raise self._abandon() from None

    def _flush(self) -> None:
        """Waits until the broker has all that was sent, so that a crash in the job's next line loses none.

        A job that sends without pause, or from far away, spends only a small share of its time on this.
        """
        start = time.monotonic()
        allowance = min(_FLUSH_SECONDS, (start - self._flush_since) * _FLUSH_SHARE)
        if allowance < _FLUSH_SECONDS / 10:
            return
        echo = [protocol.ECHO, time.monotonic_ns()]
        self._send(tuple(echo))
        while (left := start + allowance - time.monotonic()) > 0 and self._receive(left) != echo:
            pass
        now = time.monotonic()
        self._flush_since = now - (allowance - (now - start)) / _FLUSH_SHARE

    def _await(self, kind: int) -> list[Any]:
        """The client's next note of one kind, with its raw frame as a last field."""
        patience: float = self._connection.limits.stall_seconds
        while not self._abandoned and patience > 0:
            start = time.monotonic()
            message = self._receive(_WAIT_SECONDS)
            # Any longer was the job holding the GIL, which is not the client's fault.
            patience -= min(time.monotonic() - start, _WAIT_SECONDS)
            if message and message[0] == protocol.PASS and message[1] == kind:
                return message[1:]
        self._send((protocol.STALLED, self._ticket))
        raise self._abandon()

    def _receive(self, timeout: float) -> list[Any] | None:
        """The next message. A note about this request comes unpacked, after PASS. Credit is counted here."""
        try:
            message = self._connection.receive(timeout)
        except (Lost, Rejected):
            raise self._abandon() from None
        if message is None or message[0] in (protocol.PING, protocol.ECHO):
            return message
        if message == [protocol.LAST, self._ticket]:
            self._last = True
            return None
        if message[:2] != [protocol.PASS, self._ticket]:
            self._defer(message)
            return None
        note = msgpack.unpackb(message[2])
        if note[0] == payload.CREDIT:
            self._credit = min(self._credit + note[1], protocol.WINDOW_BYTES)
        return [protocol.PASS, *note, message[3]]

    def _abandon(self) -> Abandoned:
        self._abandoned = True
        return Abandoned()
