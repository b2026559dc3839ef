"""The messages that pass through the broker. `docs/protocol.md` tells their order.

A message is one frame, a msgpack array that starts with its kind. Only PASS may have a second frame, of raw
bytes. Fields of type `bytes` belong to the client and the worker: the broker never opens them.
"""

from __future__ import annotations

from typing import Any

import msgpack

VERSION = 4

CHUNK_BYTES = 512 << 10
"""The most raw bytes in one message. A slow link carries that between two heartbeats."""
WINDOW_BYTES = 8 << 20
"""How far a sender may be ahead of its receiver, per request."""
MOST_RANKS = 4096
ANY_SPAWN = 0
"""In a STOP, stands for whichever worker the device has. Real spawns count from 1."""

# The kinds are part of the protocol: add to the end, never reorder.
(
    HELLO, WELCOME, DISMISS, BYE, PING, PONG, PASS,
    SUBMIT, CANCEL, RELEASE, STATUS, STARTED, DONE, FAILED,
    OFFER, ACCEPT, RUN, CLOCK, STALLED, RESULT, FORGET,
    STOP, EXITED, LEAVING, ECHO,
    GANG, ENLIST, ENLISTED, MEET, LAST,
) = range(30)  # fmt: skip

Signatures = dict[int, tuple[type, ...]]


def _from_a_peer(fields: Signatures) -> Signatures:
    return {kind: (int, *types) for kind, types in {BYE: (), PONG: (int,), **fields}.items()}


# What the broker accepts from each role, with the types of the fields.
FROM_STRANGER: Signatures = {HELLO: (int, int, str, dict)}
FROM_ROLE = {
    "client": _from_a_peer(
        {
            SUBMIT: (int, str, str, float, bool, int, bytes),
            GANG: (int, int, str, str, float, bool, int, bytes),
            CANCEL: (int,),
            RELEASE: (int,),
            STATUS: (int,),
            PASS: (int, bytes),
        }
    ),
    "worker": _from_a_peer(
        {
            ACCEPT: (int,),
            ENLISTED: (int, str, int),
            CLOCK: (int, bool),
            STALLED: (int,),
            ECHO: (int,),
            RESULT: (int, bool, bytes),
            PASS: (int, bytes),
        }
    ),
    "supervisor": _from_a_peer({EXITED: (str, int, int, dict), LEAVING: ()}),
}


class ProtocolError(ValueError):
    """A peer sent something that the protocol does not allow. Only that peer suffers for it."""


def parse(frame: bytes, signatures: Signatures) -> list[Any]:
    """The message in `frame`, if it has one of the `signatures`."""
    try:
        message: list[Any] = msgpack.unpackb(frame)
        if type(message) is list and signatures[message[0]] == tuple(map(type, message)):
            return message
    except (ValueError, TypeError, LookupError):
        pass
    raise ProtocolError("it sent a malformed message")


def fields(details: dict[str, Any], **types: type) -> list[Any]:
    """The named values of a message's map, which must have these types."""
    for name, kind in types.items():
        if type(details.get(name)) is not kind:
            raise ProtocolError(f"it sent a message without a valid {name!r}")
    return [details[name] for name in types]


def text(value: str) -> str:
    """`value` as msgpack can carry it: a file name or an exception may hold lone surrogates."""
    return value.encode(errors="backslashreplace").decode()


def shorten(value: str, most_bytes: int) -> str:
    """As `text`, and without its middle if it is longer than about `most_bytes`."""
    data = text(value).encode()
    if len(data) > most_bytes:
        half = most_bytes // 2
        data = data[:half] + f"[... {len(data) - 2 * half:,} bytes left out ...]".encode() + data[-half:]
    return data.decode(errors="ignore")
