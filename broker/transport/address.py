"""Where a broker is, and the connection file that says so."""

from __future__ import annotations

import json
import os
import socket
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
    return Path(os.environ.get("OPSCOPE_HOME") or "~/.opscope").expanduser()


def default_file() -> Path:
    """The connection file of the user's own running cluster."""
    return home() / "cluster.json"


def resolve(address: str | os.PathLike[str]) -> Address:
    """The address that an endpoint, or the path of a connection file, stands for."""
    given = os.fspath(address)
    if given.startswith("tcp://"):
        if default_file().exists() and (own := _load(default_file())).endpoint == given:
            return own
        raise ValueError(
            f"{given} needs keys: give the path of a connection file instead. "
            "`opscope keys add NAME` on the broker's host writes one"
        )
    return Address(given) if given.startswith(_SCHEMES) else _load(Path(given).expanduser())


def _load(path: Path) -> Address:
    if not path.is_file():
        raise ValueError(
            f"there is no connection file {str(path)!r}. An address is such a file or an ipc:// endpoint; "
            "`opscope up` prints one"
        )
    try:
        with path.open("rb") as file:
            content = json.loads(file.read(_LARGEST_FILE))
        if content["version"] != FILE_VERSION:
            raise ValueError(f"it has version {content['version']!r}, and this opscope reads {FILE_VERSION}")
        address = Address(content["endpoint"], *(content.get(name, "") for name in Address._fields[1:]))
        if not address.endpoint.startswith(_SCHEMES):
            raise ValueError("its endpoint does not start with ipc:// or tcp://")
        if address.endpoint.startswith("tcp://") and not all(map(is_key, address[1:])):
            raise ValueError("one of its three keys is missing or damaged")
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        reason = error if type(error) is ValueError else "it is not JSON with a version and an endpoint"
        raise ValueError(f"cannot use {path} as a connection file: {reason}") from None
    return address


def is_key(key: str) -> bool:
    return len(key) == 40 and set(key.encode()) <= set(z85.Z85CHARS)


def write_private(path: Path, content: str) -> None:
    """Replaces `path` at once with a file that only its owner has ever been able to read."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".")
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(content)
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise


def ipc_endpoint() -> str:
    """An endpoint in a new owner-only folder, which is under /tmp if `TMPDIR` is too long for a socket."""
    fits = len(os.fsencode(tempfile.gettempdir())) < LONGEST_IPC_PATH - 40
    return f"ipc://{tempfile.mkdtemp(prefix=IPC_FOLDER_PREFIX, dir=None if fits else '/tmp')}/broker"


def is_listening(ipc_path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        return probe.connect_ex(ipc_path) == 0
