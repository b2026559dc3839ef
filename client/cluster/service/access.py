"""Where the user's broker listens, and the connection files that let other hosts in."""

from __future__ import annotations

import contextlib
import os
import re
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
    needs_ipv6,
    read_small,
    resolve,
    write_private,
)
from opscope.broker.transport.auth import Keyring

_EVERY_ADDRESS = ("*", "0.0.0.0", "::")
_HOST_AND_PORT = re.compile(r"(?:tcp://)?(?:\[([^][\s]+)\]|([^][:\s]+)):(\*|[0-9]{1,5})")


class Listen(NamedTuple):
    host: str
    """An IPv6 address has no brackets here."""
    port: int
    """0 for any that is free."""

    @classmethod
    def parse(cls, text: str) -> Listen:
        match = _HOST_AND_PORT.fullmatch(text.strip())
        if not match or (port := int(match[3].replace("*", "0"))) >= 1 << 16:
            raise ValueError(
                f"{text!r} is not HOST:PORT, such as 10.0.0.5:7800, [fd00::5]:7800, "
                "or *:7800 for every address"
            )
        return cls(match[1] or match[2], port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def to_bind(self) -> str:
        if self.host == "*":
            return f"tcp://{self}"
        family = socket.AF_INET6 if needs_ipv6(self.host) else socket.AF_INET
        try:  # ZeroMQ connects to a name, but does not bind to one.
            found = socket.getaddrinfo(self.host, None, family)[0][4]
        except OSError as error:
            raise ValueError(f"cannot listen on {self.host}: {error.strerror}; check the name") from None
        address, _ = socket.getnameinfo(found, socket.NI_NUMERICHOST | socket.NI_NUMERICSERV)
        return f"tcp://{Listen(address, self.port)}"

    def to_connect(self) -> str:
        return f"tcp://{self._replace(host=socket.gethostname()) if self.host in _EVERY_ADDRESS else self}"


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
    try:
        return Listen.parse(read_small(path).decode()).to_connect() if path.exists() else None
    except ValueError:
        raise ValueError(
            f"{path} is damaged; start the cluster again, or give --endpoint HOST:PORT"
        ) from None


def admit(name: str, role: str, endpoint: str, path: Path) -> None:
    """Makes a key, and writes the only copy of its secret to a connection file."""
    keys = keyring()
    address = Address(endpoint, keys.server_key, *keys.add(name, role))
    try:
        address.save(path)
    except BaseException:
        keys.revoke(name)
        raise
