"""The DEALER connection to the broker that clients, workers and supervisors share.

A connection never heals by itself, because messages may have been lost in between. Its owner opens a new
one, which the broker takes for a new peer.
"""

from __future__ import annotations

import contextlib
import getpass
import os
import socket
import time
from collections.abc import Callable
from typing import Any

import msgpack

from opscope.broker import protocol
from opscope.broker.limits import Limits
from opscope.broker.transport.address import Address, resolve
from opscope.broker.transport.ipc_link import IpcLink
from opscope.broker.transport.link import Ended, Link, NotAdmitted

RETRY_SECONDS = 0.1
_ANSWER_SECONDS = 5.0


class Lost(ConnectionError):
    """The broker cannot be reached, or no longer knows this peer. A new connection may work."""


class Rejected(PermissionError):
    """The broker will not have this peer, however often it tries."""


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
        self._ending: Lost | Rejected | None = None
        try:
            self.link = _open_link(where, patience)
        except Ended as error:
            raise self._ended(error) from None
        try:
            self.send((protocol.HELLO, protocol.VERSION, role, details))
            _, limits, self.first_ticket = self.expect(protocol.WELCOME, patience)
            self.limits = Limits(**limits)
        except BaseException:
            self.link.close(None)
            raise

    def send(self, message: tuple[Any, ...], data: Any = None) -> None:
        """`data` must be contiguous bytes, so that no message is left half sent, and is copied."""
        if self._ending:
            raise self._ending
        try:
            self.link.send(self.pack(message), data)
        except Ended as error:
            raise self._ended(error) from None

    def receive(self, timeout: float) -> list[Any] | None:
        """The next message, with its raw frame as a last field. None after `timeout` seconds."""
        try:
            if (frame := self.link.receive(timeout)) is None:
                return None
            message: list[Any] = msgpack.unpackb(frame)
            if (kind := message[0]) > protocol.PASS:
                return message
            if kind == protocol.PASS:
                message.append(self.link.receive_rest())
        except Ended as error:
            raise self._ended(error) from None
        if kind == protocol.PING and message[1]:
            self.send((protocol.PONG, message[1]))
        elif kind == protocol.DISMISS:
            raise self._lost(message[1]) if message[2] else self._rejected(message[1])
        return message

    def wait(self, descriptor: int, timeout: float) -> bool:
        """Until there may be a message, or `descriptor` is readable. Says whether it is."""
        try:
            return self.link.wait(descriptor, timeout)
        except Ended as error:
            raise self._ended(error) from None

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
        self.link.close(self.pack((protocol.BYE,)))

    def _ended(self, error: Ended) -> Lost | Rejected:
        return (self._rejected if isinstance(error, NotAdmitted) else self._lost)(str(error))

    def _lost(self, reason: str) -> Lost:
        self._ending = Lost(f"no connection to the broker at {self.endpoint}: {reason}")
        return self._ending

    def _rejected(self, reason: str) -> Rejected:
        self._ending = Rejected(f"the broker at {self.endpoint} rejected this {self._role}: {reason}")
        return self._ending


def _open_link(where: Address, patience: float) -> Link:
    if where.endpoint.startswith("ipc://"):
        return IpcLink(where.endpoint.removeprefix("ipc://"), patience)
    from opscope.broker.transport.zmq_link import (
        ZmqLink,  # Peers on the broker's host start sooner without it.
    )

    return ZmqLink(where)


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
