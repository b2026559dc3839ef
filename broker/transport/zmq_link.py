"""A link through ZeroMQ's library, for `tcp://` and `inproc://`. The broker shares its settings."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import zmq
from zmq.backend import Socket as _BareSocket

from opscope.broker.transport import link
from opscope.broker.transport.address import Address
from opscope.broker.transport.link import Ended, Link, NotAdmitted

# pyzmq's enums and its Python wrapper of `send` would cost more than sending does.
DONTWAIT, MORE, _POLLIN = int(zmq.DONTWAIT), int(zmq.SNDMORE | zmq.DONTWAIT), int(zmq.POLLIN)
send_frame: Callable[..., Any] = _BareSocket.send

_NEWS_MILLISECONDS = 100
_FAREWELL_MILLISECONDS = 500
_ENDINGS: dict[int, str] = {
    zmq.EVENT_CLOSED: link.NOT_THERE,
    zmq.EVENT_DISCONNECTED: link.CLOSED,
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: "the handshake failed; the broker's key may have changed",
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: link.STRANGE,
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: "its key is not admitted; ask for one made with `opscope keys add`",
}


def shared_context() -> zmq.Context[zmq.Socket[bytes]]:
    return _context_of(os.getpid())


@functools.cache
def _context_of(pid: int) -> zmq.Context[zmq.Socket[bytes]]:
    """Not pyzmq's global context, which the user's code may end. One does not survive a fork."""
    return zmq.Context()


def watch_heartbeats(socket: zmq.Socket[bytes]) -> None:
    """ZeroMQ's own thread sends and answers them, so a process that holds the GIL still counts as alive."""
    socket.heartbeat_ivl = 1000 * link.HEARTBEAT_SECONDS
    socket.heartbeat_timeout = 1000 * link.SILENCE_SECONDS


class ZmqLink(Link):
    def __init__(self, where: Address) -> None:
        self._timeout: float | None = None
        self.socket = shared_context().socket(zmq.DEALER)
        self.socket.routing_id = link.new_routing_id()
        self.socket.reconnect_ivl = -1
        self.socket.sndhwm = self.socket.rcvhwm = self.socket.linger = 0
        watch_heartbeats(self.socket)
        # The default name comes from the descriptor, which is reused before the name is free again.
        self._monitor = self.socket.get_monitor_socket(sum(_ENDINGS), f"inproc://{os.urandom(8).hex()}")
        try:
            if where.endpoint.startswith("tcp://"):
                self.socket.curve_serverkey = where.server_key.encode()
                self.socket.curve_publickey = where.public_key.encode()
                self.socket.curve_secretkey = where.secret_key.encode()
            self.socket.connect(where.endpoint)
        except zmq.ZMQError as error:
            self.close(None)
            raise ValueError(f"cannot connect to {where.endpoint}: {error.strerror}") from None

    def send(self, header: bytes, data: Any) -> None:
        try:
            if data is None:
                send_frame(self.socket, header, DONTWAIT)
            else:
                send_frame(self.socket, header, MORE)
                send_frame(self.socket, data, DONTWAIT)
        except zmq.ZMQError:
            self._check(_NEWS_MILLISECONDS)
            raise Ended(link.CLOSED) from None

    def receive(self, timeout: float) -> bytes | None:
        if timeout and timeout != self._timeout:
            self._timeout, self.socket.rcvtimeo = timeout, max(1, int(timeout * 1000))
        try:
            return self.socket.recv(0 if timeout else DONTWAIT)
        except zmq.Again:
            if timeout:
                self._check()
            return None

    def receive_rest(self) -> memoryview | None:
        return self.socket.recv(0, False).buffer if self.socket.get(zmq.RCVMORE) else None

    def wait(self, descriptor: int, timeout: float) -> bool:
        sources: list[Any] = [(self.socket, _POLLIN), (self._monitor, _POLLIN), (descriptor, _POLLIN)]
        ready = [source for source, _ in zmq.zmq_poll(sources, int(timeout * 1000))]
        if self._monitor in ready and self.socket not in ready:
            self._check()
        return descriptor in ready

    def close(self, farewell: bytes | None) -> None:
        if self.socket.closed:
            return
        if farewell:
            with contextlib.suppress(zmq.ZMQError):
                send_frame(self.socket, farewell, DONTWAIT)
        self.socket.disable_monitor()
        self._monitor.close(linger=0)
        self.socket.close(linger=_FAREWELL_MILLISECONDS if farewell else 0)

    def _check(self, milliseconds: int = 0) -> None:
        """Raises if the link has ended."""
        if self._monitor.poll(milliseconds):
            # pyzmq's reader of these imports asyncio, which would slow every process's start by a sixth.
            event = int.from_bytes(self._monitor.recv_multipart()[0][:2], sys.byteorder)
            raise (NotAdmitted if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH else Ended)(_ENDINGS[event])
