"""The DEALER connection to the broker that clients, workers and supervisors share.

A connection never heals by itself, because messages may have been lost in between. Its owner opens a new
one, which the broker takes for a new peer. ZeroMQ may drop what had arrived unread when a connection ends, so
an answer just before a broker's end can be lost with it, and its request is then reported as lost.
"""

from __future__ import annotations

import contextlib
import functools
import getpass
import math
import os
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

import msgpack
import zmq

from opscope.broker import protocol
from opscope.broker.limits import Limits
from opscope.broker.transport.address import Address, needs_ipv6, resolve

RETRY_SECONDS = 0.1
_ANSWER_SECONDS = 5.0
_HEARTBEAT_MILLISECONDS, _SILENCE_MILLISECONDS = 1000, 7000
_EVENT_MILLISECONDS = 100  # How long the monitor may take to say why a send has failed.
_BYE_MILLISECONDS = 500

_CLOSED = "the connection was closed, or fell silent"
_REASONS: dict[int, str] = {
    zmq.EVENT_CLOSED: "nothing listens there",
    zmq.EVENT_DISCONNECTED: _CLOSED,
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
    """ZeroMQ's own thread sends and answers them, so a process that holds the GIL still counts as alive.

    Both ends must have no high-water mark: behind a full queue they go unread, and a healthy peer is lost.
    """
    socket.heartbeat_ivl = _HEARTBEAT_MILLISECONDS
    socket.heartbeat_timeout = _SILENCE_MILLISECONDS


class Connection:
    """One thread at a time may use it. Any method but `close` may raise `Lost` or `Rejected`."""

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
        self.pack: Callable[[Any], bytes] = msgpack.Packer().pack
        self._role = role
        self._ending: Lost | Rejected | None = None
        self._timeout: float | None = None
        self.socket = shared_context().socket(zmq.DEALER)
        # The default name comes from the descriptor, which is reused before the name is free again.
        self._monitor = self.socket.get_monitor_socket(sum(_REASONS), f"inproc://{os.urandom(8).hex()}")
        try:
            self._connect(where)
            self.send((protocol.HELLO, protocol.VERSION, role, details))
            _, limits, self.first_ticket = self.expect(protocol.WELCOME, patience)
            self.limits = Limits(**limits)
        except BaseException:
            self._close_sockets(linger=0)
            raise

    def send(self, message: tuple[Any, ...], data: Any = None) -> None:
        """It never waits. `data` must be contiguous bytes, so that no message is left half sent."""
        if self._ending:
            raise self._ending
        try:
            if data is None:
                self.socket.send(self.pack(message))
            else:
                self.socket.send_multipart((self.pack(message), data))
        except zmq.ZMQError:
            self._raise_if_ended(_EVENT_MILLISECONDS)
            raise self._lost(_CLOSED) from None

    def receive(self, timeout: float) -> list[Any] | None:
        """The next message, with its raw frame as a last field. None after `timeout` seconds."""
        if timeout != self._timeout:
            self._timeout = None  # In case a signal's handler raises in between.
            self.socket.rcvtimeo, self._timeout = math.ceil(timeout * 1000), timeout
        try:
            message: list[Any] = msgpack.unpackb(self.socket.recv())
        except zmq.Again:
            if timeout:
                self._raise_if_ended()
            return None
        if message[0] == protocol.PASS:
            message.append(self.socket.recv(copy=False).buffer if self.socket.get(zmq.RCVMORE) else None)
        elif message[0] == protocol.PING and message[1]:
            self.send((protocol.PONG, message[1]))
        elif message[0] == protocol.DISMISS:
            raise self._lost(message[1]) if message[2] else self._rejected(message[1])
        return message

    def wait(self, descriptor: int, timeout: float) -> bool:
        """Until there may be a message, or `descriptor` is readable. Says whether it is."""
        sources: list[Any] = [(source, zmq.POLLIN) for source in (self.socket, self._monitor, descriptor)]
        ready = [source for source, _ in zmq.zmq_poll(sources, int(timeout * 1000))]
        if self._monitor in ready and self.socket not in ready:
            self._raise_if_ended()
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

    def close(self) -> None:
        if not self.socket.closed:
            with contextlib.suppress(zmq.ZMQError):
                self.socket.send(self.pack((protocol.BYE,)))
            self._close_sockets(linger=_BYE_MILLISECONDS)

    def _connect(self, where: Address) -> None:
        self.socket.routing_id = b"p" + os.urandom(15)  # A leading zero byte is ZeroMQ's own.
        self.socket.reconnect_ivl = -1
        self.socket.sndhwm = self.socket.rcvhwm = self.socket.sndtimeo = 0
        watch_heartbeats(self.socket)
        try:
            if not self.local:
                self.socket.ipv6 = needs_ipv6(where.endpoint.removeprefix("tcp://").rpartition(":")[0])
                self.socket.curve_serverkey = where.server_key.encode()
                self.socket.curve_publickey = where.public_key.encode()
                self.socket.curve_secretkey = where.secret_key.encode()
            self.socket.connect(where.endpoint)
        except zmq.ZMQError as error:
            raise ValueError(f"cannot connect to {where.endpoint}: {error.strerror}") from None

    def _close_sockets(self, linger: int) -> None:
        self.socket.disable_monitor()
        self._monitor.close(linger=0)
        self.socket.close(linger=linger)

    def _raise_if_ended(self, milliseconds: int = 0) -> None:
        if self._ending:
            raise self._ending
        if self._monitor.poll(milliseconds):
            # pyzmq's reader of these imports asyncio, which would slow every process's start by a sixth.
            event = int.from_bytes(self._monitor.recv_multipart()[0][:2], sys.byteorder)
            if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
                raise self._rejected(_REASONS[event])
            raise self._lost(_REASONS[event])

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
