"""Supervisors and their workers, as they join, die and leave."""

from __future__ import annotations

import logging
import re
from collections import deque
from collections.abc import Callable
from typing import Any

from opscope.broker.dispatch import Dispatch
from opscope.broker.peers import START_ATTEMPTS, DeviceEntry, Peer
from opscope.broker.protocol import ProtocolError, fields
from opscope.broker.rotation import selectors_of

_RETURN_SECONDS = 20.0  # How long requests wait for a device whose host was lost.
_SETTLE_SECONDS = 0.05  # A dead worker's last messages come by another connection than the news of its death.
_DEVICE_NAME = re.compile(r"\w{1,32}:[\w.-]{1,64}")

log = logging.getLogger("opscope.broker")


class NotYet(ProtocolError):
    """The peer may well be admitted if it tries again."""


class Hosts:
    def __init__(self, dispatch: Dispatch, dismiss: Callable[[Peer, str], None]) -> None:
        """`dismiss` ends a peer's connection, and invites it to connect again."""
        self._dispatch = dispatch
        self._dismiss = dismiss
        self._supervisors: dict[str, Peer] = {}
        self._exits: deque[tuple[float, DeviceEntry, int, int, dict[str, Any]]] = deque()

    def add_supervisor(self, peer: Peer, details: dict[str, Any]) -> None:
        id, host, names, killable = fields(details, id=str, host=str, devices=list, killable=bool)
        if not all(type(name) is str and _DEVICE_NAME.fullmatch(name) for name in names):
            raise ProtocolError("it named a device wrongly")
        if (earlier := self._supervisors.get(id)) and earlier.key == peer.key:
            self._dismiss(earlier, "it has connected again")
        if id in self._supervisors:
            raise ProtocolError("its id is in use")
        for device in self._dispatch.devices:
            if device.host == host and device.name in names and not device.name.startswith("cpu:"):
                raise NotYet(f"{device} already has a worker, and a device takes only one")
        peer.name = id
        self._supervisors[id] = peer
        for name in dict.fromkeys(names):
            device = peer.devices[name] = DeviceEntry(name, host, selectors_of(host, name), peer, killable)
            self._dispatch.devices[device] = None
            self._dispatch.rotation.register(device)
            log.info("%s is registered", device)

    def add_worker(self, peer: Peer, details: dict[str, Any]) -> DeviceEntry:
        id, name, spawn, pid = fields(details, supervisor=str, device=str, spawn=int, pid=int)
        supervisor = self._supervisors.get(id)
        if not supervisor or supervisor.key != peer.key or not (device := supervisor.devices.get(name)):
            raise NotYet("its supervisor has not joined")
        self._settle(device)
        self._dispatch.stop_worker(device)  # If it has one, that lost its connection unnoticed.
        if spawn <= device.ended_spawn or (device.request and device.request.state != "placed"):
            raise NotYet("it is being replaced")
        if device.failing and not device.leaving:
            self._dispatch.rotation.register(device)
        device.worker, device.spawn, device.pid, peer.device = peer, spawn, pid, device
        device.used, device.failed_starts, device.problem = details.get("used") is True, 0, ""
        device.clients.clear()
        log.info("%s is ready (pid %d)", device, pid)
        return device

    def start(self, device: DeviceEntry) -> None:
        """Puts a new worker to work. Those of a new host line up as listed, whichever came up first."""
        self._dispatch.ready(device)
        siblings = device.supervisor.devices.values()
        if not any(sibling.used or sibling.request or not sibling.worker for sibling in siblings):
            for sibling in siblings:
                self._dispatch.rotation.withdraw(sibling)
                self._dispatch.ready(sibling)

    def exited(self, supervisor: Peer, name: str, spawn: int, last_ticket: int, end: dict[str, Any]) -> None:
        types = {"cause": str, "traceback": str, "signal": str, "exit_code": int, "failed_starts": int}
        end = dict(zip(types, fields(end, **types), strict=True))
        if (device := supervisor.devices.get(name)) is None:
            raise ProtocolError("it spoke of a device that is not its own")
        if spawn >= device.spawn:  # Its successor has a connection of its own, and may have been heard first.
            self._dispatch.rotation.withdraw(device)
        self._exits.append((self._dispatch.now + _SETTLE_SECONDS, device, spawn, last_ticket, end))

    def leaving(self, supervisor: Peer) -> None:
        for device in supervisor.devices.values():
            device.leaving = True
            self._dispatch.rotation.unregister(device, self._dispatch.now + _RETURN_SECONDS)
            if device.request is None or device.request.state != "sent":
                self._dispatch.close(device)

    def lose_worker(self, worker: Peer) -> None:
        if worker.device:
            self._dispatch.stop_worker(worker.device)

    def lose_supervisor(self, supervisor: Peer) -> None:
        del self._supervisors[supervisor.name]
        for device in supervisor.devices.values():
            device.leaving = True
            self._dispatch.rotation.unregister(device, self._dispatch.now + _RETURN_SECONDS)
        for device in supervisor.devices.values():
            self._settle(device)
            del self._dispatch.devices[device]
            if worker := device.worker:
                device.worker = worker.device = None
                self._dismiss(worker, "its supervisor has gone")
            if request := device.request:
                message = (
                    f"{device} was lost while it ran {request.label}: its host died, left or was cut off"
                )
                self._dispatch.interrupted(device, request.state == "sent", message, {})
            log.info("%s has gone", device)

    def tick(self) -> None:
        while self._exits and self._exits[0][0] <= self._dispatch.now:
            self._reap(*self._exits.popleft()[1:])

    def _settle(self, device: DeviceEntry) -> None:
        for exit in [exit for exit in self._exits if exit[1] is device]:
            self._exits.remove(exit)
            self._reap(*exit[1:])

    def _reap(self, device: DeviceEntry, spawn: int, last_ticket: int, end: dict[str, Any]) -> None:
        if spawn < device.spawn:
            return
        dispatch, request = self._dispatch, device.request
        expected = spawn <= device.ended_spawn
        device.ended_spawn = spawn
        dispatch.stop_worker(device)
        device.failed_starts = end["failed_starts"]
        if device.failed_starts:
            device.problem = f"{end['cause']}\n{end['traceback']}".strip()
            if device.failed_starts >= START_ATTEMPTS:
                dispatch.rotation.unregister(device)
        if request and (request.state != "placed" or device.failed_starts or not expected):
            message = f"the worker of {device} (pid {device.pid}) {end['cause']} while it ran {request.label}"
            dispatch.interrupted(device, request.ticket == last_ticket, message, end)
        device.pid = 0
        dispatch.counters["worker_exits"] += 1
