"""The keys that a broker admits over TCP, and the ZAP handler that checks them."""

from __future__ import annotations

import functools
import json
import logging
import os
import re
import threading
from pathlib import Path
from typing import NamedTuple

import zmq
from zmq.utils import z85

from opscope.broker.transport.address import is_key, read_small, write_private

ROLES = ("client", "worker")
_FILE_VERSION = 1
_NAME = re.compile(r"\w[\w.@-]{0,63}", re.ASCII)

log = logging.getLogger("opscope.broker")


class Key(NamedTuple):
    name: str
    role: str
    public_key: str


class Keyring:
    """An owner-only folder with the broker's own pair, and one file per admitted public key."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._own = Path(folder) / "broker.json"
        self._admitted = Path(folder) / "admitted"

    @property
    def server_key(self) -> str:
        return self._own_pair[0]

    @property
    def server_secret(self) -> str:
        return self._own_pair[1]

    @functools.cached_property
    def _own_pair(self) -> list[str]:
        """Made on first use, so that listing the keys writes nothing."""
        if not self._own.exists():
            public, secret = _new_pair()
            _write(self._own, public_key=public, secret_key=secret)
        return _read(self._own, "public_key", "secret_key")

    def add(self, name: str, role: str) -> tuple[str, str]:
        """Admits a new pair, and returns its public and its secret key. The secret is not kept."""
        if role not in ROLES:
            raise ValueError(f"a key's role is client or worker, not {role!r}")
        if self._file(name).exists():
            raise ValueError(f"there is already a key named {name!r}; revoke it first, or pick another name")
        public, secret = _new_pair()
        self._own.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _write(self._file(name), role=role, public_key=public)
        return public, secret

    def revoke(self, name: str) -> None:
        if not self._file(name).exists():
            names = ", ".join(key.name for key in self.entries()) or "none"
            raise ValueError(f"there is no key named {name!r}; the keys are: {names}")
        self._file(name).unlink()

    def entries(self) -> list[Key]:
        """The admitted keys, by name. A damaged file admits nobody, and locks nobody else out."""
        keys = []
        for path in sorted(self._admitted.glob("*.json")):
            try:
                keys.append(Key(path.stem, *_read(path, "role", "public_key")))
            except (OSError, ValueError) as error:
                log.warning("%s", error)
        return keys

    def find(self, public_key: str) -> Key | None:
        return next((key for key in self.entries() if key.public_key == public_key), None)

    def admits(self, key: Key) -> bool:
        """Whether a key that was found earlier has not been revoked since."""
        try:
            return Key(key.name, *_read(self._admitted / f"{key.name}.json", "role", "public_key")) == key
        except (FileNotFoundError, ValueError):
            return False
        except OSError:  # Such as a lack of descriptors, which is no reason to end everyone's work.
            return True

    def _file(self, name: str) -> Path:
        if not _NAME.fullmatch(name):
            raise ValueError(f"{name!r} cannot name a key; use up to 64 letters, digits and _ . @ -")
        return self._admitted / f"{name}.json"


def _new_pair() -> tuple[str, str]:
    public, secret = zmq.curve_keypair()
    return public.decode(), secret.decode()


def _write(path: Path, **content: str) -> None:
    write_private(path, json.dumps({"version": _FILE_VERSION, **content}, indent=2) + "\n")


def _read(path: Path, *names: str) -> list[str]:
    try:
        content = json.loads(read_small(path))
        valid = (content[name] in ROLES if name == "role" else is_key(content[name]) for name in names)
        if content["version"] == _FILE_VERSION and all(valid):
            return [content[name] for name in names]
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    raise ValueError(f"{path} is damaged or from a newer opscope; restore it or remove it")


def guard(context: zmq.Context[zmq.Socket[bytes]], keyring: Keyring) -> None:
    """Checks every CURVE handshake in `context` until it ends. Without this, CURVE admits any key."""
    handler = context.socket(zmq.REP)
    handler.bind("inproc://zeromq.zap.01")
    threading.Thread(target=_answer, args=(handler, keyring), name="opscope-keys", daemon=True).start()


def _answer(handler: zmq.Socket[bytes], keyring: Keyring) -> None:
    try:
        while True:
            version, request, _, origin, _, mechanism, *credentials = handler.recv_multipart()
            public_key = z85.encode(credentials[0]) if mechanism == b"CURVE" else b""
            admitted = keyring.find(public_key.decode())
            if not admitted:
                log.warning("rejected an unknown key from %s", origin.decode())
            handler.send_multipart([version, request, b"200" if admitted else b"400", b"", public_key, b""])
    except zmq.ContextTerminated:
        pass
    finally:
        handler.close(linger=0)
