"""The life of a gang in the broker. Each rank is a request of its own, and rank 0 waits in the queue for all.

No rank runs until the worker of every rank has answered ENLIST, so a gang that loses a worker before that
goes back to the queue whole. A rank that fails later takes the others with it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from opscope.broker import protocol
from opscope.broker.dispatch import Dispatch, Send, log, request_of
from opscope.broker.gangs.rotation import GangRotation
from opscope.broker.limits import Limits
from opscope.broker.peers import DeviceEntry, GangEntry, Peer, RequestEntry
from opscope.broker.protocol import ProtocolError

_LONGEST_ADDRESS = 64
_MOST_NAMED = 16


class GangDispatch(Dispatch):
    """The owner calls `settle` after each thing that it reports."""

    rotation: GangRotation[DeviceEntry, RequestEntry]

    def __init__(self, send: Send, limits: Limits, expecting: Callable[[], bool], first_ticket: int) -> None:
        super().__init__(send, limits, expecting, first_ticket)
        self.rotation = GangRotation()

    def submit_gang(self, client: Peer, nproc: int, first_id: int, *fields: Any) -> None:
        """`fields` are those of `submit`. The ranks have the ids from `first_id` on."""
        if not 0 < nproc <= protocol.MOST_RANKS or not 0 <= first_id < 1 << 62:
            raise ProtocolError("it sent a gang with a size or an id out of range")
        gang = GangEntry([self._entry(client, first_id + rank, *fields) for rank in range(nproc)])
        for rank, request in enumerate(gang.ranks):
            request.gang, request.rank, request.nproc = gang, rank, nproc
            client.requests[request.id] = request
        self.counters["submitted"] += nproc - 1
        self._admit(gang.ranks[0])

    def cancel(self, client: Peer, id: int) -> None:
        """Ranks that are running are cancelled one by one, so that each is confirmed to be off its device."""
        request = client.requests.get(id)
        started = request is not None and request.state == "sent"
        super().cancel(client, id)
        if request and request.gang:
            if started:
                self._tell_if_last(request.gang)
            else:
                self._stop_others(request.gang, f"rank {request.rank} was cancelled")

    def enlisted(self, worker: Peer, ticket: int, address: str, port: int) -> None:
        """Rank 0 says where it listens for the others."""
        request = request_of(worker, ticket)
        if request is None or (gang := request.gang) is None or request.state != "offered":
            return
        if request.rank == 0:
            gang.rendezvous = address[:_LONGEST_ADDRESS], port
        gang.enlisted.add(request.rank)
        workers = [rank.device.worker for rank in gang.ranks if rank.device and rank.device.worker]
        if len(gang.enlisted) == len(workers) == request.nproc:
            self._start(gang, workers)

    def accept(self, worker: Peer, ticket: int) -> None:
        if (request := request_of(worker, ticket)) and not request.gang:
            super().accept(worker, ticket)

    def interrupted(self, device: DeviceEntry, started: bool, message: str, details: dict[str, Any]) -> None:
        request = device.request
        if request is None or request.gang is None or request.answered:
            super().interrupted(device, started, message, details)
        elif any(rank.state == "sent" for rank in request.gang.ranks):
            lost = f"the worker of {device} was lost as {request.label} started"
            super().interrupted(device, True, message or lost, details)
        else:
            self._put_back(request.gang, device)

    def settle(self) -> None:
        while self.rotation.unsettled and (placed := self.rotation.settle()):
            devices, request = placed
            self._count_queued(request, -1)
            if request.gang:
                self._place_gang(request.gang, devices)
            else:
                self._place(request, devices[0])

    def fail_stalled(self, request: RequestEntry) -> None:
        if not request.answered:  # As it is when another rank has just been failed.
            super().fail_stalled(request)

    # The steps.

    def _can_serve(self, request: RequestEntry) -> bool:
        return self.rotation.can_gather(request, self.now) if request.gang else super()._can_serve(request)

    def _place_gang(self, gang: GangEntry, devices: list[DeviceEntry]) -> None:
        gang.hosts = [device.host for device in devices]
        for request, device in zip(gang.ranks, devices, strict=True):
            self._occupy(device, request)
        if all(device.killable for device in devices):
            for request, device in zip(gang.ranks, devices, strict=True):
                self._deliver(request, device)
        else:
            message = "the workers of an inproc cluster share one process, so it offers no nproc; use ipc"
            self._fail(gang.ranks[0], "refused", message)
            self._abandon(gang.ranks[0])

    def _hand_over(self, request: RequestEntry, worker: Peer) -> None:
        if request.gang:
            request.state = "offered"
            place = request.client.number, request.rank, request.gang.hosts
            self._send(worker, (protocol.ENLIST, request.ticket, *place))
        else:
            super()._hand_over(request, worker)

    def _start(self, gang: GangEntry, workers: list[Peer]) -> None:
        for request, worker in zip(gang.ranks, workers, strict=True):
            if request.state != "offered" or request.answered:  # An earlier rank's worker has gone.
                return
            self._send(worker, (protocol.MEET, request.ticket, *gang.rendezvous))
            self._run(request, worker)
        self._tell_if_last(gang)

    def _put_back(self, gang: GangEntry, lost: DeviceEntry) -> None:
        log.info("gang %s never started, having lost %s, and is placed again", gang.ranks[0], lost)
        self.counters["placed_again"] += 1
        devices = [request.device for request in gang.ranks if request.device]
        for device in devices:
            self._vacate(device)
        for request in gang.ranks:
            request.state, request.device, request.deadline = "waiting", None, math.inf
        gang.enlisted.clear()
        self.rotation.put_back(gang.ranks[0])
        self._count_queued(gang.ranks[0], 1)
        for device in devices:
            if device is not lost:
                self.ready(device)

    def _unqueue(self, request: RequestEntry) -> None:
        if request.rank == 0:
            super()._unqueue(request)

    def _fail_unmatched(self, request: RequestEntry) -> None:
        if not request.gang or not self.rotation.can_serve(request.selector, self.now):
            super()._fail_unmatched(request)
            return
        usable = [device for device in self.devices if not device.leaving and not device.failing]
        there = ", ".join(str(device) for device in usable if request.selector in device.selectors)
        matching = f" that match {request.selector!r}" if request.selector else ""
        message = (
            f"{request.label} needs {request.nproc} devices of one kind{matching}, and the pool has "
            f"{there or 'none'}. Ask for fewer, or add devices with --devices or `opscope worker`"
        )
        self._fail(request, "no_device", message)

    def _fail(
        self, request: RequestEntry, cause: str, message: str, details: dict[str, Any] | None = None
    ) -> None:
        if request.gang and request.deadline <= self.now:
            message += _still_running(request.gang)
        super()._fail(request, cause, message, details)
        if request.gang:
            self._stop_others(request.gang, f"rank {request.rank} failed")

    def _stop_others(self, gang: GangEntry, reason: str) -> None:
        others = [request for request in gang.ranks if not request.answered]
        for request in others:
            super()._fail(request, "stopped", f"rank {request.rank} was stopped, because {reason}")
        for request in others:
            self._abandon(request)

    def _answer(self, request: RequestEntry, outcome: str, message: tuple[Any, ...]) -> None:
        super()._answer(request, outcome, message)
        if request.gang and outcome == "done":
            self._tell_if_last(request.gang)

    def _tell_if_last(self, gang: GangEntry) -> None:
        """Rank 0 serves the rendezvous, so it ends only after the others."""
        first, *others = gang.ranks
        worker = first.device.worker if first.device and not first.answered else None
        if worker and all(request.answered for request in others):
            self._send(worker, (protocol.LAST, first.ticket))


def _still_running(gang: GangEntry) -> str:
    """Ranks that wait for a stuck one run out of time with it, so the first to do so need not be at fault."""
    ranks = [str(rank.rank) for rank in gang.ranks if not rank.answered and rank.deadline < math.inf]
    if len(ranks) < 2:
        return ""
    named = ", ".join(ranks) if len(ranks) <= _MOST_NAMED else f"{', '.join(ranks[:_MOST_NAMED])} and more"
    return f". Ranks {named} were still running, and any of them may have kept the others waiting"
