"""What the broker knows of the processes, devices and requests that it serves."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

import psutil

from opscope.broker.protocol import Signatures
from opscope.broker.transport.auth import Key

START_ATTEMPTS = 4
"""A device whose worker fails this often in a row at start is `failing`: requests no longer wait for it."""


@dataclass(slots=True, eq=False)
class Peer:
    """One connection. A process that connects again is a new peer."""

    route: bytes
    number: int
    key: Key | None
    """None unless it came over TCP."""
    role: str
    signatures: Signatures
    name: str = ""
    process: psutil.Process | None = None
    """That of a client on this host."""
    gone: bool = False
    sent: int = 0
    pinged: int = 0
    read: int = 0
    """Of the bytes `sent`, how many there were at the last PING, and at the last one that was answered."""
    read_at: float = 0.0
    requests: dict[int, RequestEntry] = field(default_factory=dict)
    """A client's, by its own ids."""
    devices: dict[str, DeviceEntry] = field(default_factory=dict)
    """A supervisor's."""
    device: DeviceEntry | None = None
    """A worker's."""


@dataclass(slots=True, eq=False)
class DeviceEntry:
    name: str
    host: str
    selectors: tuple[str, ...]
    supervisor: Peer
    killable: bool
    worker: Peer | None = None
    """None while no worker can take a request: it is starting, lost or being stopped."""
    spawn: int = 0
    """Which of the supervisor's processes is meant, so that news of an earlier one is ignored."""
    ended_spawn: int = 0
    """No process up to this one may join again."""
    pid: int = 0
    clients: set[int] = field(default_factory=set)
    """The numbers of the clients that the worker has served."""
    used: bool = False
    request: RequestEntry | None = None
    failed_starts: int = 0
    problem: str = ""
    leaving: bool = False

    def __str__(self) -> str:
        return f"{self.host}/{self.name}"

    @property
    def failing(self) -> bool:
        return self.failed_starts >= START_ATTEMPTS

    def status(self, now: float) -> dict[str, Any]:
        state = "busy" if self.request else "idle" if self.worker else "starting"
        return {
            "device": self.name,
            "host": self.host,
            "pid": self.pid or None,
            "busy": self.request is not None,
            "state": "leaving" if self.leaving else "failing" if self.failed_starts else state,
            "problem": self.problem,
            "request": self.request and self.request.status(now),
        }


@dataclass(slots=True, eq=False)
class RequestEntry:
    client: Peer
    id: int
    label: str
    selector: str
    timeout: float
    """Seconds that are left on the device, or infinity."""
    fresh: bool
    size: int
    payload: bytes
    arrival: int
    submitted_at: float
    state: Literal["waiting", "placed", "offered", "sent"] = "waiting"
    """A `placed` request has a device, and waits for a new worker on it."""
    device: DeviceEntry | None = None
    ticket: int = 0
    """Its name between the broker and the worker. Each placement has a new one."""
    sent_at: float = 0.0
    deadline: float = float("inf")
    announced: bool = False
    answered: bool = False
    """The client has its answer, or wants none. The worker may still be running the request."""
    cancelling: bool = False
    """The client waits to hear that the request is off its device."""
    gang: GangEntry | None = None
    rank: int = 0
    nproc: int = 0
    """The size of its gang, if it has one."""

    def __str__(self) -> str:
        return f"{self.client.number}.{self.id}"

    def status(self, now: float) -> dict[str, Any]:
        return {
            "id": str(self),
            "client": self.client.name,
            "label": self.label,
            "selector": self.selector,
            "seconds": now - (self.sent_at if self.state == "sent" else self.submitted_at),
            **({"rank": self.rank, "nproc": self.nproc} if self.gang else {}),
        }


@dataclass(slots=True, eq=False)
class GangEntry:
    ranks: list[RequestEntry]
    hosts: list[str] = field(default_factory=list)
    """Each rank's, once it is placed."""
    enlisted: set[int] = field(default_factory=set)
    """The ranks whose workers have said that they are there."""
    rendezvous: tuple[str, int] = ("", 0)
