"""What carries a connection's frames: a ZeroMQ DEALER, as the broker sees it."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from typing import Any

HEARTBEAT_SECONDS = 1
SILENCE_SECONDS = 7

NOT_THERE = "nothing listens there"
CLOSED = "the connection was closed, or fell silent"
STRANGE = "the handshake failed; something else may be listening there"


class Ended(Exception):
    """The link is of no more use, for the reason given."""


class NotAdmitted(Ended):
    """A new link would end in the same way."""


class Link(ABC):
    """One thread at a time may use it. Making one, and any method but `close`, may raise `Ended`."""

    @abstractmethod
    def send(self, header: bytes, data: Any) -> None:
        """Sends one frame, or two unless `data` is None."""

    @abstractmethod
    def receive(self, timeout: float) -> bytes | bytearray | None:
        """The first frame of the next message. None after `timeout` seconds."""

    @abstractmethod
    def receive_rest(self) -> memoryview | None:
        """The second frame of that message, if it has one."""

    @abstractmethod
    def wait(self, descriptor: int, timeout: float) -> bool:
        """Until there may be a message, or `descriptor` is readable. Says whether it is."""

    @abstractmethod
    def close(self, farewell: bytes | None) -> None:
        """Tries for a moment to send `farewell` first."""


def new_routing_id() -> bytes:
    return b"p" + os.urandom(15)  # A leading zero byte is ZeroMQ's own.
