"""What the transport itself knows of a message's sender. A routing id proves nothing."""

from __future__ import annotations

import psutil
import zmq


def public_key_of(frame: zmq.Frame) -> str:
    """The key that the sender proved in its handshake, if it came over TCP."""
    return _property(frame, "User-Id")


def process_of(frame: zmq.Frame) -> psutil.Process | None:
    """The process that connected, if it came over ipc from a PID namespace that is visible here."""
    host, *credentials = _property(frame, "Peer-Address").split(":")  # `localhost:UID:GID:PID`
    if host != "localhost" or len(credentials) != 3:
        return None
    try:
        return psutil.Process(int(credentials[2]))
    except (psutil.Error, OSError):
        return None


def has_died(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
    except (psutil.Error, OSError):  # Such as a lack of descriptors.
        return False


def _property(frame: zmq.Frame, name: str) -> str:
    try:
        return str(frame.get(name))
    except zmq.ZMQError:
        return ""
