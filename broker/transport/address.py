"""Where a broker is, and the connection file that says so."""

from __future__ import annotations

import json
import os
import reprlib
import socket
import stat
import tempfile
from pathlib import Path
from typing import NamedTuple

from zmq.utils import z85

FILE_VERSION = 1
LONGEST_IPC_PATH = 103  # macOS; Linux allows 107.
IPC_FOLDER_PREFIX = "opscope-socket-"
_SCHEMES = ("ipc://", "tcp://", "inproc://")
_LARGEST_FILE = 1 << 16


class Address(NamedTuple):
    """An endpoint and, for `tcp://`, the broker's public key and the peer's own pair, in Z85."""

    endpoint: str
    server_key: str = ""
    public_key: str = ""
    secret_key: str = ""

    def __repr__(self) -> str:
        return f"Address({self.endpoint!r})"  # Tracebacks and logs must not show the secret.

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an owner-only connection file."""
        content = {name: value for name, value in self._asdict().items() if value}
        write_private(Path(path), json.dumps({"version": FILE_VERSION, **content}, indent=2) + "\n")


def home() -> Path:
    return Path(os.path.expanduser(os.environ.get("OPSCOPE_HOME") or "~/.opscope"))


def default_file() -> Path:
    """The connection file of the user's own running cluster."""
    return home() / "cluster.json"


def resolve(address: str | os.PathLike[str]) -> Address:
    """The address that an endpoint, or the path of a connection file, stands for."""
    given = os.fspath(address)
    if given.startswith("tcp://"):
        if os.path.exists(default_file()) and (own := _load(default_file())).endpoint == given:
            return own
        raise ValueError(
            f"{given} needs keys: give the path of a connection file instead. "
            "`opscope keys add NAME` on the broker's host writes one"
        )
    return Address(given) if given.startswith(_SCHEMES) else _load(Path(given).expanduser())


def _load(path: Path) -> Address:
    if not os.path.isfile(path):
        raise ValueError(
            f"there is no connection file {str(path)!r}. An address is such a file or an ipc:// endpoint; "
            "`opscope up` prints one"
        )
    try:
        content = json.loads(read_small(path))
        if content["version"] != FILE_VERSION:
            version = reprlib.repr(content["version"])
            raise ValueError(f"it has version {version}, and this opscope reads {FILE_VERSION}")
        address = Address(content["endpoint"], *(content.get(name, "") for name in Address._fields[1:]))
        if not address.endpoint.startswith(_SCHEMES) or not address.endpoint.isprintable():
            raise ValueError("its endpoint is damaged, or does not start with ipc:// or tcp://")
        if address.endpoint.startswith("tcp://") and not all(map(is_key, address[1:])):
            raise ValueError("one of its three keys is missing or damaged")
    except OSError as error:
        raise ValueError(f"cannot use {path} as a connection file: {error.strerror}") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        reason = error if type(error) is ValueError else "it is not JSON with a version and an endpoint"
        raise ValueError(f"cannot use {path} as a connection file: {reason}") from None
    return address


def is_key(key: object) -> bool:
    return isinstance(key, str) and len(key) == 40 and set(key) <= set(z85.Z85CHARS.decode())


def read_small(path: Path) -> bytes:
    """A connection file, a key or the like. Raises `ValueError` at once for what cannot be one."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a regular file")
    if status.st_size > _LARGEST_FILE:
        raise ValueError(f"it has {status.st_size:,} bytes, and such a file has at most {_LARGEST_FILE:,}")
    with path.open("rb") as file:
        return file.read(_LARGEST_FILE)


def write_private(path: Path, content: str) -> None:
    """Replaces `path`, whole or not at all, with a file that only its owner has ever been able to read."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".")
        try:
            with open(descriptor, "w", encoding="utf-8") as file:
                file.write(content)
                file.flush()
                os.fsync(descriptor)  # A network disk may say only now that it is full.
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def needs_ipv6(host: str) -> bool:
    """Whether `host` has no IPv4 address. One that has both is reached by IPv4, where its broker listens."""
    try:
        return all(family != socket.AF_INET for family, *_ in socket.getaddrinfo(host.strip("[]"), None))
    except (OSError, UnicodeError):  # Using it will say what is wrong.
        return host.startswith("[")


def ipc_endpoint() -> str:
    """An endpoint in a new owner-only folder, which is under /tmp if `TMPDIR` is too long for a socket."""
    fits = len(os.fsencode(tempfile.gettempdir())) < LONGEST_IPC_PATH - 40
    return f"ipc://{tempfile.mkdtemp(prefix=IPC_FOLDER_PREFIX, dir=None if fits else '/tmp')}/broker"


def is_listening(ipc_path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        return probe.connect_ex(ipc_path) == 0
