"""The life of a request in the broker: waiting, placed on a device, sent to its worker, answered.

Every request is answered exactly once, in `_answer`, unless its client withdraws it. A worker that has been
told to stop never gets another request, so stopping one never costs anyone else's work. There is no I/O
here: messages leave through `send`, and the owner keeps `now` current.
"""

from __future__ import annotations

import itertools
import logging
import math
from collections import Counter
from collections.abc import Callable
from typing import Any, Protocol

from opscope.broker import protocol
from opscope.broker.limits import Limits
from opscope.broker.peers import DeviceEntry, Peer, RequestEntry
from opscope.broker.protocol import ProtocolError
from opscope.broker.rotation import Rotation

_CANCEL_GRACE = 0.25  # A cancelled request that ends within this spares a warm worker.
_KILL_SECONDS = 5.0  # A process that has not died by then is stuck in its driver, and starts nothing.
_CANCEL_PAUSE = 0.05
_LONGEST_NAME = 256

log = logging.getLogger("opscope.broker")


class Send(Protocol):
    def __call__(self, peer: Peer, message: tuple[Any, ...], data: Any = None) -> bool:
        """False if the peer has gone, in which case it has certainly not got the message."""


class Dispatch:
    def __init__(self, send: Send, limits: Limits, expecting: Callable[[], bool], first_ticket: int) -> None:
        """While `expecting()`, a request waits even if no registered device matches it."""
        self.now = 0.0
        self.rotation: Rotation[DeviceEntry, RequestEntry] = Rotation()
        self.devices: dict[DeviceEntry, None] = {}
        self.counters: Counter[str] = Counter()
        self.queued_bytes = 0
        self.tickets = itertools.count(first_ticket)
        self._held_bytes = 0
        self._send = send
        self._limits = limits
        self._expecting = expecting
        self._busy: set[DeviceEntry] = set()
        self._cancelling: dict[Peer, float] = {}  # Clients that are paused, and until when.

    # What clients say.

    def submit(self, client: Peer, id: int, *fields: Any) -> None:
        client.requests[id] = request = self._entry(client, id, *fields)
        self._admit(request)

    def cancel(self, client: Peer, id: int) -> None:
        """Answers once the request cannot start: at once, unless a worker has it."""
        if request := client.requests.pop(id, None):
            request.answered = True
            self.counters["cancelled"] += 1
            log.info("request %s is cancelled", request)
            self._abandon(request)
        if not request or request.state != "sent":
            self._send(client, (protocol.CANCEL, id))
            return
        request.cancelling = True
        # A client that cancels its requests one by one would otherwise find each next one already started.
        if client.requests:
            self.rotation.pause(client)
            self._cancelling[client] = math.inf

    def pass_to_worker(self, client: Peer, id: int, note: bytes, data: Any = None) -> None:
        request = client.requests.get(id)
        if request and request.state == "sent" and request.device and (worker := request.device.worker):
            if worker.sent - worker.read > 4 * protocol.WINDOW_BYTES:
                raise ProtocolError("it sent more than it had credit for")
            self._send(worker, (protocol.PASS, request.ticket, note), data)

    def forget(self, client: Peer, key: int | None = None) -> None:
        """Tells the workers to drop one value that the client has `put`, or all that they have of it."""
        for device in self.devices:
            if device.worker and client.number in device.clients:
                self._send(device.worker, (protocol.FORGET, client.number, key))
                if key is None:
                    device.clients.remove(client.number)

    def resume(self, client: Peer) -> None:
        for device, request in self.rotation.resume(client):
            self._count_queued(request, -1)
            self._place(request, device)

    # What workers say.

    def accept(self, worker: Peer, ticket: int) -> None:
        if (request := request_of(worker, ticket)) and request.state == "offered":
            self._run(request, worker)

    def clock(self, worker: Peer, ticket: int, running: bool) -> None:
        """The time that arguments and results take to travel does not count against a timeout."""
        if (request := request_of(worker, ticket)) and not request.answered:
            if running:
                request.deadline = self.now + request.timeout
            elif request.deadline < math.inf:
                request.timeout, request.deadline = request.deadline - self.now, math.inf

    def stalled(self, worker: Peer, ticket: int) -> None:
        if (request := request_of(worker, ticket)) and not request.answered:
            # The client gets no other device to hold up until it shows that it reads again.
            self.rotation.pause(request.client)
            self._send(request.client, (protocol.PING, request.client.sent))
            self.fail_stalled(request)

    def pass_to_client(self, worker: Peer, ticket: int, note: bytes, data: Any = None) -> None:
        if (request := request_of(worker, ticket)) and not request.answered:
            if not request.announced:
                self._announce(request)
            self._send(request.client, (protocol.PASS, request.id, note), data)

    def result(self, worker: Peer, ticket: int, retire: bool, payload: bytes) -> None:
        request = request_of(worker, ticket)
        if request is None or request.state != "sent" or (device := request.device) is None:
            return
        if not request.answered:
            self._answer(request, "done", (protocol.DONE, request.id, self._info(request), payload))
        self._vacate(device)
        if retire or request.fresh:
            self.stop_worker(device)
        else:
            self.ready(device)

    # What happens to devices.

    def ready(self, device: DeviceEntry) -> None:
        """The device's worker has nothing to do."""
        if device.request:
            self._deliver(device.request, device)
        elif device.leaving:
            self.stop_worker(device)
        elif device.worker and (request := self.rotation.ready(device)):
            self._count_queued(request, -1)
            self._place(request, device)

    def stop_worker(self, device: DeviceEntry) -> None:
        """Has the worker replaced. Its request, if any, waits for the supervisor to say how far it got."""
        self.rotation.withdraw(device)
        if device.worker:
            # If the STOP is lost with its connection, this has the worker join the supervisor's next one.
            self._send(device.worker, (protocol.DISMISS, "it is being replaced", True))
            device.worker.device, device.worker = None, None
            device.ended_spawn = device.spawn
            self._send(device.supervisor, (protocol.STOP, device.name, device.spawn))

    def close(self, device: DeviceEntry) -> None:
        """Stops the worker of a device that is leaving and runs nothing, even one that is still starting."""
        self.stop_worker(device)
        self._send(device.supervisor, (protocol.STOP, device.name, protocol.ANY_SPAWN))
        self.interrupted(device, False, "", {})

    def interrupted(self, device: DeviceEntry, started: bool, message: str, details: dict[str, Any]) -> None:
        """The device's worker has gone. Its request fails if it may have started, or is placed again."""
        if (request := device.request) is None:
            return
        if started and not request.answered:
            self._fail(request, "crashed", message, details)
        self._vacate(device)
        if not request.answered:
            log.info("request %s never started on %s, and is placed again", request, device)
            self.counters["placed_again"] += 1
            request.state, request.device, request.deadline = "waiting", None, math.inf
            if other := self.rotation.put_back(request):
                self._place(request, other)
            else:
                self._count_queued(request, 1)

    @property
    def idle(self) -> bool:
        return not self._busy and not self._cancelling

    def tick(self) -> None:
        for device in list(self._busy):
            if (request := device.request) is None or request.state != "sent":
                continue
            if self.now >= request.deadline:
                if not request.answered:
                    message = f"{request.label} ran past its timeout on {device}, and was stopped"
                    self._fail(request, "deadline", message)
                self.stop_worker(device)
                if not device.killable or self.now >= request.deadline + _KILL_SECONDS:
                    self._confirm_cancel(request)
            elif not request.announced and not request.answered:
                self._announce(request)
        for client in [client for client, until in self._cancelling.items() if until <= self.now]:
            del self._cancelling[client]
            self.resume(client)
        if not self._expecting():
            for request in self.rotation.stranded(self.now):
                self._unqueue(request)
                self._fail_unmatched(request)

    def fail_stalled(self, request: RequestEntry) -> None:
        limit = self._limits.describe("stall_seconds")
        self._fail(
            request,
            "deadline",
            f"{request.label} was stopped: the seconds that its client kept it waiting reached {limit}",
        )
        self._abandon(request)

    # The steps.

    def _entry(
        self, client: Peer, id: int, label: str, selector: str, timeout: float, fresh: bool, size: int,
        payload: bytes,
    ) -> RequestEntry:  # fmt: skip
        if id in client.requests or size < 0 or not timeout > 0 or len(label + selector) > 2 * _LONGEST_NAME:
            raise ProtocolError("it sent a request with an id that is in use, or with a field out of range")
        size = max(size, len(payload))
        return RequestEntry(
            client, id, label, selector, timeout, fresh, size, payload, next(self.tickets), self.now
        )

    def _admit(self, request: RequestEntry) -> None:
        self.counters["submitted"] += 1
        if request.size > self._limits.request_bytes:
            limit = self._limits.describe("request_bytes")
            self._fail(request, "refused", f"the request has {request.size:,} bytes, which is past {limit}")
        elif not self._can_serve(request) and not self._expecting():
            self._fail_unmatched(request)
        elif device := self.rotation.submit(request):
            self._place(request, device)
        else:
            self._count_queued(request, 1)
            if passed := self._passed_limit():
                self._unqueue(request)
                self._fail(request, "overloaded", f"the queue is at {passed}; send the request again later")

    def _can_serve(self, request: RequestEntry) -> bool:
        return self.rotation.can_serve(request.selector, self.now)

    def _occupy(self, device: DeviceEntry, request: RequestEntry) -> None:
        request.state, request.device, request.ticket = "placed", device, next(self.tickets)
        device.request = request
        self._busy.add(device)

    def _place(self, request: RequestEntry, device: DeviceEntry) -> None:
        self._occupy(device, request)
        if not device.killable and (request.fresh or request.timeout < math.inf):
            message = "an inproc cluster cannot end a worker, so it offers neither timeout nor fresh; use ipc"
            self._fail(request, "refused", message)
            self._abandon(request)
        else:
            self._deliver(request, device)

    def _deliver(self, request: RequestEntry, device: DeviceEntry) -> None:
        if (worker := device.worker) is None:
            return
        if request.fresh and device.used:
            self.stop_worker(device)
        else:
            self._hand_over(request, worker)

    def _hand_over(self, request: RequestEntry, worker: Peer) -> None:
        if worker.key:
            # Its host may be cut off. Until it has answered, the request is certain not to have started.
            request.state = "offered"
            self._send(worker, (protocol.OFFER, request.ticket))
        else:
            self._run(request, worker)

    def _run(self, request: RequestEntry, worker: Peer) -> None:
        device, client = request.device, request.client.number
        assert device
        if self._send(worker, (protocol.RUN, request.ticket, client, request.id, request.payload)):
            request.state, request.sent_at, request.deadline = "sent", self.now, self.now + request.timeout
            device.used = True
            device.clients.add(client)
        else:
            self.stop_worker(device)
            self.interrupted(device, False, "", {})

    def _announce(self, request: RequestEntry) -> None:
        """A quick request is never announced, which saves it a message."""
        request.announced = True
        self._send(request.client, (protocol.STARTED, request.id, self._info(request)))

    def _abandon(self, request: RequestEntry) -> None:
        """Frees whatever an answered request still holds."""
        if (device := request.device) is None:
            self._unqueue(request)
        elif request.state == "sent":
            request.deadline = min(request.deadline, self.now + _CANCEL_GRACE)
        else:
            self._vacate(device)
            self.ready(device)

    def _confirm_cancel(self, request: RequestEntry) -> None:
        if request.cancelling:
            request.cancelling = False
            self._send(request.client, (protocol.CANCEL, request.id))
            if request.client in self._cancelling:
                self._cancelling[request.client] = self.now + _CANCEL_PAUSE

    def _vacate(self, device: DeviceEntry) -> None:
        assert device.request
        self._confirm_cancel(device.request)
        device.request = None
        self._busy.remove(device)

    def _unqueue(self, request: RequestEntry) -> None:
        self.rotation.remove(request)
        self._count_queued(request, -1)

    def _count_queued(self, request: RequestEntry, sign: int) -> None:
        self.queued_bytes += sign * request.size
        self._held_bytes += sign * len(request.payload)

    def _passed_limit(self) -> str | None:
        limits = self._limits
        if self.rotation.waiting > limits.queued_requests:
            return limits.describe("queued_requests")
        if self.queued_bytes > limits.queued_bytes:
            return limits.describe("queued_bytes")
        return limits.describe("held_bytes") if self._held_bytes > limits.held_bytes else None

    def _fail_unmatched(self, request: RequestEntry) -> None:
        for device in self.devices:
            if device.failing and request.selector in device.selectors:
                self._fail(request, "crashed", f"the worker of {device} cannot start: {device.problem}")
                return
        there = ", ".join(str(device) for device in self.devices if not device.leaving)
        wanted = f"no device matches {request.selector!r}" if request.selector else "there is no device"
        advice = f"the devices are {there}" if there else "none is registered; add one with `opscope worker`"
        self._fail(request, "no_device", f"{wanted}: {advice}")

    def _fail(
        self, request: RequestEntry, cause: str, message: str, details: dict[str, Any] | None = None
    ) -> None:
        log.info("request %s failed: %s", request, message)
        info = self._info(request) if request.state == "sent" else None
        self._answer(request, cause, (protocol.FAILED, request.id, info, cause, message, details or {}))

    def _answer(self, request: RequestEntry, outcome: str, message: tuple[Any, ...]) -> None:
        self._send(request.client, message)
        request.answered = True
        del request.client.requests[request.id]
        self.counters[outcome] += 1
        log.debug("request %s (%s) ended on %s: %s", request, request.label, request.device, outcome)

    def _info(self, request: RequestEntry) -> tuple[str, str, int, float, float]:
        device, sent_at = request.device, request.sent_at
        assert device
        return device.name, device.host, device.pid, sent_at - request.submitted_at, self.now - sent_at


def request_of(worker: Peer, ticket: int) -> RequestEntry | None:
    request = worker.device.request if worker.device else None
    return request if request and request.ticket == ticket else None
