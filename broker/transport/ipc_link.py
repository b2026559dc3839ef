"""A link for `ipc://` that speaks ZeroMQ's wire protocol, ZMTP 3.1, on a plain Unix socket.

ZeroMQ's library passes every message through a thread of its own, and those hops are a large part of a small
call. Here the calling thread writes and reads the socket, and the broker still sees a DEALER.

Each read or write and its change to a buffer are one chain of `map`s. No Python runs in between, so an
exception from a signal's handler, such as Ctrl-C, never leaves the stream out of step.
"""

from __future__ import annotations

import contextlib
import math
import select
import socket
import struct
import time
from typing import Any

from opscope.broker.transport import link
from opscope.broker.transport.link import Ended, Link

_MORE, _LONG, _COMMAND = 1, 2, 4
_HEAD = struct.Struct(">BQ")
_SIGNATURE = b"\xff" + bytes(8) + b"\x7f"
_GREETING = (_SIGNATURE + b"\x03\x01NULL").ljust(64, b"\0")
_READY = b"\x05READY\x0bSocket-Type\0\0\0\x06DEALER\x08Identity\0\0\0\x10"
_PING = b"\x04PING\0\0"

_READ_BYTES = (1 << 16,)
_AT_ONCE = (int(socket.MSG_DONTWAIT | getattr(socket, "MSG_NOSIGNAL", 0)),)


class IpcLink(Link):
    def __init__(self, path: str, patience: float) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._descriptor = self._socket.fileno()
        self._unread, self._unsent = bytearray(), bytearray()
        self._flags = 0  # Of the frame that was last received.
        self._timeout = 0.0
        self._silence = 0.0  # Only the time spent waiting: a process may itself have been stopped.
        try:
            self._connect(path)
            self._shake_hands(patience)
        except BaseException:
            self._socket.close()
            raise

    def send(self, header: bytes, data: Any) -> None:
        """It waits while the broker is thousands of messages behind."""
        if data is None:
            self._write(_HEAD.pack(_LONG, len(header)) + header)
        else:
            self._write(_HEAD.pack(_LONG | _MORE, len(header)) + header + _HEAD.pack(_LONG, len(data)) + data)
        while self._unsent:
            self._poll({self._descriptor: select.POLLIN | select.POLLOUT}, link.HEARTBEAT_SECONDS)
            self._read(0)  # The broker's pings show that it is alive.
            self._write(b"")

    def receive(self, timeout: float) -> bytearray | None:
        unread = self._unread
        while unread or self._read(timeout):
            start, end = _span(unread)
            if end > len(unread):
                if not self._read(timeout):
                    break
                continue
            self._flags, frame = unread[0], unread[start:end]
            del unread[:end]
            if self._flags < _COMMAND:
                return frame
        return None

    def receive_rest(self) -> memoryview | None:
        if not self._flags & _MORE:
            return None
        while (frame := self.receive(link.HEARTBEAT_SECONDS)) is None:
            pass
        return memoryview(frame)

    def wait(self, descriptor: int, timeout: float) -> bool:
        if self._unread and _span(self._unread)[1] <= len(self._unread):
            timeout = 0
        return descriptor in self._poll({self._descriptor: select.POLLIN, descriptor: select.POLLIN}, timeout)

    def close(self, farewell: bytes | None) -> None:
        if farewell:
            with contextlib.suppress(Ended):
                self._write(_HEAD.pack(_LONG, len(farewell)) + farewell)
        self._socket.close()

    def _connect(self, path: str) -> None:
        try:
            self._socket.setblocking(False)
            self._socket.connect(path)
            self._socket.setblocking(True)
        except OSError as error:
            if error.errno:
                raise Ended(link.NOT_THERE) from None
            raise ValueError(f"cannot connect to ipc://{path}: {error}") from None

    def _shake_hands(self, patience: float) -> None:
        """No message may be sent until the broker has begun its READY, which `receive` then skips."""
        self._write(_GREETING + _command(_READY + link.new_routing_id()))
        deadline = time.monotonic() + patience
        while len(self._unread) <= len(_GREETING) and self._unread[:1] in (b"", _SIGNATURE[:1]):
            if time.monotonic() >= deadline:
                raise Ended(f"there was no answer in {patience:.0f} s")
            self._silence = 0.0  # Nor may a PING: ZeroMQ would hang up.
            self._read(link.HEARTBEAT_SECONDS / 10)
        if self._unread[0] != _SIGNATURE[0] or self._unread[12:32] != _GREETING[12:32]:
            raise Ended(link.STRANGE)
        del self._unread[: len(_GREETING)]

    def _write(self, data: bytes) -> None:
        """Sends as much as the socket takes at once."""
        unsent = self._unsent
        unsent += data
        try:
            any(map(unsent.__delitem__, map(slice, map(self._socket.send, (unsent,), _AT_ONCE))))
        except BlockingIOError:
            pass
        except OSError as error:
            raise _closed(error) from None

    def _read(self, timeout: float) -> bool:
        """Says whether any bytes came in time."""
        had = len(self._unread)
        try:
            if timeout and timeout != self._timeout:
                limit = struct.pack("ll", *divmod(math.ceil(timeout * 1e6), 10**6))
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
                self._timeout = timeout
            any(map(self._unread.extend, map(self._socket.recv, _READ_BYTES, (0,) if timeout else _AT_ONCE)))
        except BlockingIOError:
            if timeout:
                self._note_silence(timeout)
            return False
        except OSError as error:
            raise _closed(error) from None
        if len(self._unread) == had:
            raise Ended(link.CLOSED)
        self._silence = 0.0
        return True

    def _poll(self, wanted: dict[int, int], timeout: float) -> dict[int, int]:
        poller = select.poll()
        for descriptor, events in wanted.items():
            poller.register(descriptor, events)
        start = time.monotonic()
        ready = dict(poller.poll(timeout * 1000))
        if self._descriptor not in ready:
            self._note_silence(min(time.monotonic() - start, timeout))
        return ready

    def _note_silence(self, seconds: float) -> None:
        """The broker's ZeroMQ thread answers a PING, however busy its loop is."""
        before, self._silence = self._silence, self._silence + seconds
        if self._silence > link.SILENCE_SECONDS:
            raise Ended(link.CLOSED)
        if before // link.HEARTBEAT_SECONDS != self._silence // link.HEARTBEAT_SECONDS:
            self._write(_command(_PING))


def _command(body: bytes) -> bytes:
    return bytes((_COMMAND, len(body))) + body


def _span(unread: bytearray) -> tuple[int, int]:
    """Where the body of the first frame starts and ends. It ends past `unread` until all of it has come."""
    if unread[0] & _LONG:
        return 9, 9 + int.from_bytes(unread[1:9], "big")
    return 2, 2 + sum(unread[1:2])


def _closed(error: OSError) -> Exception:
    """One without a number is not the socket's: it is a `TimeoutError` from a signal's handler, say."""
    return Ended(link.CLOSED) if error.errno else error
