"""Where the user's broker listens, and the connection files that let other hosts in."""

from __future__ import annotations

import contextlib
import os
import socket
from pathlib import Path
from typing import NamedTuple

from opscope.broker.transport.address import (
    LONGEST_IPC_PATH,
    Address,
    default_file,
    home,
    ipc_endpoint,
    is_listening,
    resolve,
    write_private,
)
from opscope.broker.transport.auth import Keyring

_EVERY_ADDRESS = ("*", "0.0.0.0")


class Listen(NamedTuple):
    host: str
    port: int
    """0 for any that is free."""

    @classmethod
    def parse(cls, text: str) -> Listen:
        host, _, port = text.removeprefix("tcp://").rpartition(":")
        if not host or not (port == "*" or (port.isdecimal() and int(port) < 1 << 16)):
            raise ValueError(f"{text!r} is not HOST:PORT, such as 10.0.0.5:7800, or *:7800 for every address")
        return cls(host, 0 if port == "*" else int(port))

    def to_bind(self) -> str:
        try:  # ZeroMQ connects to a name, but does not bind to one.
            address = "*" if self.host in _EVERY_ADDRESS else socket.gethostbyname(self.host)
        except OSError as error:
            raise ValueError(f"cannot listen on {self.host}: {error.strerror}; check the name") from None
        return f"tcp://{address}:{self.port or '*'}"

    def to_connect(self) -> str:
        return f"tcp://{socket.gethostname() if self.host in _EVERY_ADDRESS else self.host}:{self.port}"


def local_endpoint() -> str:
    """The same at every start if the path fits a socket, so that whoever holds it can rejoin."""
    path = home().absolute() / "socket" / "broker"
    return f"ipc://{path}" if len(os.fsencode(path)) <= LONGEST_IPC_PATH else ipc_endpoint()


def remove_local_files() -> None:
    """Removes the connection file, and the socket of a broker that was killed. The caller holds the lock."""
    with contextlib.suppress(ValueError, OSError):
        path = Path(resolve(default_file()).endpoint.removeprefix("ipc://"))
        if not path.exists() or (path.is_socket() and not is_listening(str(path))):
            path.unlink(missing_ok=True)
            path.parent.rmdir()
    default_file().unlink(missing_ok=True)


def keyring() -> Keyring:
    return Keyring(home() / "keys")


def announce(endpoint: str) -> None:
    """Notes where other hosts reach the broker, for the connection files that are written from now on."""
    write_private(home() / "endpoint", endpoint)


def announced() -> str | None:
    path = home() / "endpoint"
    return path.read_text(encoding="utf-8") if path.exists() else None


def admit(name: str, role: str, endpoint: str, path: Path) -> None:
    """Makes a key, and writes the only copy of its secret to a connection file."""
    keys = keyring()
    address = Address(endpoint, keys.server_key, *keys.add(name, role))
    try:
        address.save(path)
    except OSError:
        keys.revoke(name)
        raise
