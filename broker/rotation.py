"""Which request goes to which device. Pure state: no I/O, and the time is passed in.

The rules:
- A device is in the rotation only from `ready` until it is given a request or `withdraw`n.
- A request goes to the matching device that has been idle longest. With none idle, it waits.
- A device that becomes ready serves the client whose turn it is, with that client's oldest matching request.
- So no idle device ever matches a waiting request, except those of a paused client.

Waiting requests sit in one lane per selector, and a device matches five selectors. So each step costs the
same however many devices and requests there are.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Generic, Protocol, TypeVar

ANY_DEVICE = ""


def kind_of(device: str) -> str:
    return device.partition(":")[0]


def selectors_of(host: str, device: str) -> tuple[str, ...]:
    kind = kind_of(device)
    return tuple(dict.fromkeys((ANY_DEVICE, kind, device, f"{host}/{kind}", f"{host}/{device}")))


class Matchable(Protocol):
    @property
    def selectors(self) -> tuple[str, ...]: ...


class Placeable(Protocol):
    @property
    def client(self) -> Hashable: ...

    @property
    def selector(self) -> str: ...

    @property
    def arrival(self) -> int:
        """Rises with each request that the broker takes."""


D = TypeVar("D", bound=Matchable)
R = TypeVar("R", bound=Placeable)


class Rotation(Generic[D, R]):
    def __init__(self) -> None:
        self.waiting = 0
        # A plain dict is slow to find its first key after many removals; an OrderedDict is not.
        self._idle: dict[str, OrderedDict[D, None]] = {ANY_DEVICE: OrderedDict()}
        self._registered: dict[str, set[D]] = {}
        self._idle_of: dict[D, list[OrderedDict[D, None]]] = {}  # Those of `_idle` that a device belongs in.
        self._queues: dict[Hashable, dict[str, OrderedDict[R, None]]] = {}
        self._lanes: dict[str, OrderedDict[Hashable, int]] = {}  # The clients, with their places in turn.
        self._turns = itertools.count()
        self._paused: set[Hashable] = set()
        self._expected: dict[str, float] = {}

    def register(self, device: D) -> None:
        """From now on, requests wait for `device` even while it is not ready."""
        for selector in device.selectors:
            self._registered.setdefault(selector, set()).add(device)
        self._idle_of[device] = [self._idle[s] for s in device.selectors if s in self._idle]

    def unregister(self, device: D, expected_until: float = 0.0) -> None:
        """Requests that only `device` matches go on waiting for its return until `expected_until`."""
        self.withdraw(device)
        for selector in device.selectors if self._idle_of.pop(device, None) else ():
            self._registered[selector].remove(device)
            self._expected[selector] = max(expected_until, self._expected.get(selector, 0.0))
            if not self._registered[selector]:
                del self._registered[selector]
                if selector != ANY_DEVICE:
                    self._idle.pop(selector, None)

    def can_serve(self, selector: str, now: float) -> bool:
        return selector in self._registered or now < self._expected.get(selector, 0.0)

    def submit(self, request: R) -> D | None:
        """Gives the device that now runs `request`, or None if it waits."""
        client, selector = request.client, request.selector
        if (idle := self._idle.get(selector) or self._idle_for(selector)) and client not in self._paused:
            device = next(iter(idle))
            self.withdraw(device)
            return device
        queues = self._queues.setdefault(client, {})
        if selector not in queues:
            queues[selector] = OrderedDict()
            if client not in self._paused:
                self._join_lane(client, selector)
        queues[selector][request] = None
        self.waiting += 1
        return None

    def put_back(self, request: R) -> D | None:
        """As `submit`, for a request that was placed but never started. It keeps its place in the order."""
        if (device := self.submit(request)) is None:
            queue = self._queues[request.client][request.selector]
            earlier = list(itertools.takewhile(lambda other: other.arrival < request.arrival, queue))
            for other in (request, *reversed(earlier)):
                queue.move_to_end(other, last=False)
        return device

    def ready(self, device: D) -> R | None:
        """Gives the request that a registered `device` now runs, or None if it joins the rotation."""
        lanes = self._lanes and [*filter(None, map(self._lanes.get, device.selectors))]
        if not lanes:
            for idle in self._idle_of[device]:
                idle[device] = None
            return None
        client = next(iter(lanes[0] if len(lanes) == 1 else min(lanes, key=_first_turn)))
        turn = next(self._turns)
        for lane in lanes:
            if client in lane:
                lane[client] = turn
                lane.move_to_end(client)
        queues = self._queues[client]
        heads = [next(iter(queues[selector])) for selector in device.selectors if selector in queues]
        request = heads[0] if len(heads) == 1 else min(heads, key=lambda head: head.arrival)
        self.remove(request)
        return request

    def withdraw(self, device: D) -> None:
        for idle in self._idle_of.get(device, ()):
            idle.pop(device, None)

    def remove(self, request: R) -> None:
        """Takes a waiting request out."""
        client, selector = request.client, request.selector
        queues = self._queues[client]
        del queues[selector][request]
        self.waiting -= 1
        if not queues[selector]:
            del queues[selector]
            if client not in self._paused:
                self._leave_lane(client, selector)
            if not queues:
                del self._queues[client]

    def pause(self, client: Hashable) -> None:
        """The client's requests wait, even for an idle device, until `resume`."""
        if client not in self._paused:
            self._paused.add(client)
            for selector in self._queues.get(client, ()):
                self._leave_lane(client, selector)

    def resume(self, client: Hashable) -> list[tuple[D, R]]:
        """Gives the requests that now run, each with its device."""
        if client not in self._paused:
            return []
        self._paused.remove(client)
        queues = self._queues.get(client, {})
        for selector in queues:
            self._join_lane(client, selector)
        placed = []
        while heads := [next(iter(queue)) for selector, queue in queues.items() if self._idle_for(selector)]:
            request = min(heads, key=lambda head: head.arrival)
            device = next(iter(self._idle[request.selector]))
            self.withdraw(device)
            self.remove(request)
            placed.append((device, request))
        return placed

    def stranded(self, now: float) -> list[R]:
        """The waiting requests that no registered or expected device matches."""
        self._expected = {selector: until for selector, until in self._expected.items() if now < until}
        return [
            request
            for selector, lane in self._lanes.items()
            if not self.can_serve(selector, now)
            for client in lane
            for request in self._queues[client][selector]
        ]

    def __iter__(self) -> Iterator[R]:
        """The waiting requests, client by client."""
        return (request for queues in self._queues.values() for queue in queues.values() for request in queue)

    def _idle_for(self, selector: str) -> OrderedDict[D, None] | None:
        """A selector gets its own order of idle devices when it is first asked for: most never are."""
        if selector not in self._idle and (devices := self._registered.get(selector)):
            idle = self._idle[selector] = OrderedDict(
                (d, None) for d in self._idle[ANY_DEVICE] if d in devices
            )
            for device in devices:
                self._idle_of[device].append(idle)
        return self._idle.get(selector)

    def _join_lane(self, client: Hashable, selector: str) -> None:
        self._lanes.setdefault(selector, OrderedDict())[client] = next(self._turns)

    def _leave_lane(self, client: Hashable, selector: str) -> None:
        del self._lanes[selector][client]
        if not self._lanes[selector]:
            del self._lanes[selector]


def _first_turn(lane: OrderedDict[Hashable, int]) -> int:
    return next(iter(lane.values()))
