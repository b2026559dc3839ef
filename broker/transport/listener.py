"""The broker's one ROUTER socket, bound so that only admitted peers can reach it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

import zmq

from opscope.broker.limits import Limits
from opscope.broker.protocol import CHUNK_BYTES
from opscope.broker.transport.address import IPC_FOLDER_PREFIX, LONGEST_IPC_PATH, is_listening
from opscope.broker.transport.auth import Keyring, guard
from opscope.broker.transport.connection import shared_context, watch_heartbeats

_CLOSE_MILLISECONDS = 200


class Listener:
    def __init__(self, endpoints: Sequence[str], keyring: Keyring | None, limits: Limits) -> None:
        self.endpoints: list[str] = []
        # inproc needs the context of its peers. Keys need one of their own, since it has one ZAP handler.
        self._own_context = None if any(e.startswith("inproc://") for e in endpoints) else zmq.Context()
        self.socket: zmq.Socket[bytes] = (self._own_context or shared_context()).socket(zmq.ROUTER)
        self.socket.router_mandatory = True
        self.socket.sndtimeo = 0
        # These count messages. The broker counts each peer's unread bytes instead, and limits its queue.
        self.socket.sndhwm = self.socket.rcvhwm = 0
        self.socket.backlog = 1024
        # A frame past this is cut off without a word, so it leaves room to refuse a smaller one by name.
        self.socket.maxmsgsize = 4 * max(limits.header_bytes, CHUNK_BYTES)
        try:
            # Each bind takes the options that are set at that moment, so TCP comes last. Its keys and
            # its heartbeats must not reach ipc, where a client may be suspended and come back.
            bound = {e: self._bind(e) for e in endpoints if not e.startswith("tcp://")}
            if remote := [e for e in endpoints if e.startswith("tcp://")]:
                self._require_keys(keyring)
                bound |= {e: self._bind(e) for e in remote}
        except BaseException:
            self.close()
            raise
        self.endpoints = [bound[endpoint] for endpoint in endpoints]

    def close(self) -> None:
        self.socket.close(linger=_CLOSE_MILLISECONDS)
        if self._own_context:
            self._own_context.term()
        for path in (Path(e.removeprefix("ipc://")) for e in self.endpoints if e.startswith("ipc://")):
            with contextlib.suppress(OSError):
                path.unlink(missing_ok=True)
                if path.parent.name.startswith(IPC_FOLDER_PREFIX):
                    path.parent.rmdir()

    def _require_keys(self, keyring: Keyring | None) -> None:
        if keyring is None or self._own_context is None:
            raise ValueError("a tcp:// endpoint needs keys, and cannot be combined with inproc://")
        guard(self._own_context, keyring)
        self.socket.curve_server = True
        self.socket.curve_secretkey = keyring.server_secret.encode()
        watch_heartbeats(self.socket)

    def _bind(self, endpoint: str) -> str:
        if endpoint.startswith("ipc://"):
            endpoint = f"ipc://{_private_path(endpoint.removeprefix('ipc://'))}"
        elif not endpoint.startswith(("tcp://", "inproc://")):
            raise ValueError(f"cannot listen on {endpoint!r}; use ipc://PATH or tcp://HOST:PORT")
        self.socket.ipv6 = endpoint.startswith(("tcp://[", "tcp://*"))  # Such a socket takes IPv4 too.
        try:
            self.socket.bind(endpoint)
        except zmq.ZMQError as error:
            raise OSError(f"cannot listen on {endpoint}: {zmq.strerror(error.errno or 0)}") from None
        self.endpoints.append(self.socket.getsockopt_string(zmq.LAST_ENDPOINT))
        return self.endpoints[-1]


def _private_path(given: str) -> Path:
    """Whoever can reach an ipc socket is admitted, so its folder must be closed to others."""
    path = Path(os.path.abspath(given))
    if len(os.fsencode(path)) > LONGEST_IPC_PATH:
        raise ValueError(
            f"the socket path {path} is longer than {LONGEST_IPC_PATH} bytes; pick a shorter one"
        )
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = path.parent.stat()
    if folder.st_uid != os.getuid() or folder.st_mode & 0o077:
        raise ValueError(
            f"others can enter {path.parent}, and whoever reaches the socket can run code as you; "
            "put it in a folder of your own with mode 700"
        )
    # A second bind would silently take the path from a running broker, or delete a file.
    if path.exists() and (not path.is_socket() or is_listening(str(path))):
        raise OSError(f"cannot listen on ipc://{path}: it is in use")
    return path
