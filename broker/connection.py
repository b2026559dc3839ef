"""The DEALER connection to the broker that clients, workers and supervisors share.

A connection never heals by itself, because messages may have been lost in between. Its owner opens a new
one, which the broker takes for a new peer.
"""

from __future__ import annotations

import contextlib
import functools
import getpass
import os
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

import msgpack
import zmq
from zmq.backend import Socket as _BareSocket

from opscope.broker import protocol
from opscope.broker.address import resolve
from opscope.broker.limits import Limits

# pyzmq's enums and its Python wrapper of `send` would cost more than sending does.
DONTWAIT, MORE, _POLLIN = int(zmq.DONTWAIT), int(zmq.SNDMORE | zmq.DONTWAIT), int(zmq.POLLIN)
send_frame: Callable[..., Any] = _BareSocket.send

RETRY_SECONDS = 0.1
_HEARTBEAT_MILLISECONDS = 1000
_SILENCE_MILLISECONDS = 7000
_ANSWER_SECONDS = 5.0
_ENDINGS: dict[int, str] = {
    zmq.EVENT_CLOSED: "nothing listens there",
    zmq.EVENT_DISCONNECTED: "the connection was closed, or fell silent",
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: "the handshake failed; the broker's key may have changed",
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: "the handshake failed; something else may be listening there",
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: "its key is not admitted; ask for one made with `opscope keys add`",
}


class Lost(ConnectionError):
    """The broker cannot be reached, or no longer knows this peer. A new connection may work."""


class Rejected(PermissionError):
    """The broker will not have this peer, however often it tries."""


def shared_context() -> zmq.Context[zmq.Socket[bytes]]:
    return _context_of(os.getpid())


@functools.cache
def _context_of(pid: int) -> zmq.Context[zmq.Socket[bytes]]:
    """Not pyzmq's global context, which the user's code may end. One does not survive a fork."""
    return zmq.Context()


def watch_heartbeats(socket: zmq.Socket[bytes]) -> None:
    """ZeroMQ's own thread sends and answers them, so a process that holds the GIL still counts as alive."""
    socket.heartbeat_ivl = _HEARTBEAT_MILLISECONDS
    socket.heartbeat_timeout = _SILENCE_MILLISECONDS


class Connection:
    """One thread at a time may use it. Any method may raise `Lost` or `Rejected`."""

    limits: Limits
    first_ticket: int
    """The broker's tickets from before this connection are smaller."""

    def __init__(
        self, address: str, role: str, details: dict[str, Any], patience: float = _ANSWER_SECONDS
    ) -> None:
        """Reads `address` anew, since a restarted broker may have moved, and waits to be welcomed."""
        where = resolve(address)
        self.endpoint = where.endpoint
        self.local = not where.endpoint.startswith("tcp://")
        self._role = role
        self.pack: Callable[[Any], bytes] = msgpack.Packer().pack
        self._timeout: float | None = None
        self._ending: Lost | Rejected | None = None
        self.socket = shared_context().socket(zmq.DEALER)
        self._recv = self.socket.recv  # A socket's attributes are slow to look up.
        self.socket.routing_id = b"p" + os.urandom(15)  # A leading zero byte is ZeroMQ's own.
        self.socket.reconnect_ivl = -1
        self.socket.sndhwm = self.socket.rcvhwm = self.socket.linger = 0
        watch_heartbeats(self.socket)
        # The default name comes from the descriptor, which is reused before the name is free again.
        self._monitor = self.socket.get_monitor_socket(sum(_ENDINGS), f"inproc://{os.urandom(8).hex()}")
        try:
            if not self.local:
                self.socket.curve_serverkey = where.server_key.encode()
                self.socket.curve_publickey = where.public_key.encode()
                self.socket.curve_secretkey = where.secret_key.encode()
            self.socket.connect(where.endpoint)
            self.send((protocol.HELLO, protocol.VERSION, role, details))
            _, limits, self.first_ticket = self.expect(protocol.WELCOME, patience)
            self.limits = Limits(**limits)
        except BaseException as error:
            self._close(0)
            if isinstance(error, zmq.ZMQError):
                raise ValueError(f"cannot connect to {where.endpoint}: {error.strerror}") from None
            raise

    def send(self, message: tuple[Any, ...], data: Any = None) -> None:
        """Never blocks. `data` must be contiguous, so that no message is left half sent, and is copied."""
        if self._ending:
            raise self._ending
        header = self.pack(message)
        try:
            if data is None:
                send_frame(self.socket, header, DONTWAIT)
            else:
                send_frame(self.socket, header, MORE)
                send_frame(self.socket, data, DONTWAIT)
        except zmq.ZMQError:
            self.check(RETRY_SECONDS)
            raise self._lost(_ENDINGS[zmq.EVENT_DISCONNECTED]) from None

    def receive(self, timeout: float) -> list[Any] | None:
        """The next message, with its raw frame as a last field. None after `timeout` seconds."""
        if timeout and timeout != self._timeout:
            self._timeout, self.socket.rcvtimeo = timeout, max(1, int(timeout * 1000))
        try:
            frame = self._recv(0 if timeout else DONTWAIT)
        except zmq.Again:
            if timeout:
                self.check()
            return None
        message: list[Any] = msgpack.unpackb(frame)
        if (kind := message[0]) > protocol.PASS:
            return message
        if kind == protocol.PASS:
            message.append(self._recv(0, False).buffer if self.socket.get(zmq.RCVMORE) else None)
        elif kind == protocol.PING:
            if message[1]:
                self.send((protocol.PONG, message[1]))
        elif kind == protocol.DISMISS:
            raise self._lost(message[1]) if message[2] else self._rejected(message[1])
        return message

    def wait(self, descriptor: int, timeout: float) -> bool:
        """Until there is a message, or `descriptor` is readable. Says whether it is."""
        sources: list[Any] = [(self.socket, _POLLIN), (self._monitor, _POLLIN), (descriptor, _POLLIN)]
        ready = [source for source, _ in zmq.zmq_poll(sources, int(timeout * 1000))]
        if self._monitor in ready and self.socket not in ready:
            self.check()
        return descriptor in ready

    def expect(self, kind: int, patience: float = _ANSWER_SECONDS) -> list[Any]:
        """Waits for a message of one kind, and drops others."""
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline:
            if (message := self.receive(0.02)) and message[0] == kind:
                return message
        raise self._lost(f"there was no answer in {patience:.0f} s")

    def status(self) -> dict[str, Any]:
        """For a client's connection that has nothing under way."""
        self.send((protocol.STATUS, 0))
        status: dict[str, Any] = self.expect(protocol.STATUS)[2]
        return status

    def check(self, timeout: float = 0.0) -> None:
        """Raises if the connection has ended."""
        if self._monitor.poll(int(timeout * 1000)):
            # pyzmq's reader of these imports asyncio, which would slow every process's start by a sixth.
            event = int.from_bytes(self._monitor.recv_multipart()[0][:2], sys.byteorder)
            raise (self._rejected if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH else self._lost)(
                _ENDINGS[event]
            )

    def close(self) -> None:
        if not self.socket.closed:
            with contextlib.suppress(zmq.ZMQError):
                send_frame(self.socket, self.pack((protocol.BYE,)), DONTWAIT)
            self._close(500)

    def _close(self, linger: int) -> None:
        self.socket.disable_monitor()
        self._monitor.close(linger=0)
        self.socket.close(linger=linger)

    def _lost(self, reason: str) -> Lost:
        self._ending = Lost(f"no connection to the broker at {self.endpoint}: {reason}")
        return self._ending

    def _rejected(self, reason: str) -> Rejected:
        self._ending = Rejected(f"the broker at {self.endpoint} rejected this {self._role}: {reason}")
        return self._ending


def connect_client(address: str, patience: float = _ANSWER_SECONDS) -> Connection:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        user = str(os.getuid())
    name = protocol.text(f"{user}@{socket.gethostname()}:{os.getpid()}")
    return Connection(address, "client", {"name": name}, patience)


def ask_status(address: str | os.PathLike[str]) -> dict[str, Any]:
    """The workers, the queue and the counters of the broker at `address`."""
    with contextlib.closing(connect_client(os.fspath(address))) as connection:
        return connection.status()
