"""The rotation, for a pool that also serves gangs. Pure state, like the rotation itself.

The rules:
- A gang waits in the lanes as one request. When its turn comes, it starts to gather.
- A gang that gathers holds back each idle device that it could run on. It starts on all its devices at once.
- It runs on devices of one kind: on one host if any host has enough, and otherwise across hosts.
- A device goes to the gang that started to gather first. That gang waits for running requests alone, so gangs
  neither starve nor deadlock.
- Between two gangs, a device takes one turn in the lanes if an older request waits there. So a stream of
  gangs starves no single request.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Protocol, TypeVar

from opscope.broker.rotation import Matchable, Placeable, Rotation, kind_of


class Located(Matchable, Protocol):
    @property
    def host(self) -> str: ...

    @property
    def name(self) -> str: ...


class Sized(Placeable, Protocol):
    @property
    def nproc(self) -> int:
        """How many devices a gang takes. 0 for a single request."""


D = TypeVar("D", bound=Located)
R = TypeVar("R", bound=Sized)


class GangRotation(Rotation[D, R]):
    """Only `settle` starts a gang. While `unsettled`, call it after any other method."""

    def __init__(self) -> None:
        super().__init__()
        self._gangs: dict[R, None] = {}  # All that wait, in the lanes or gathering.
        self._gathering: dict[R, None] = {}
        self._held: dict[D, None] = {}
        self._ran_a_gang: set[D] = set()
        self._choices: dict[tuple[str, int], list[list[D]]] = {}

    @property
    def unsettled(self) -> bool:
        return bool(self._gathering or self._held)

    def register(self, device: D) -> None:
        super().register(device)
        self._choices.clear()

    def unregister(self, device: D, expected_until: float = 0.0) -> None:
        super().unregister(device, expected_until)
        self._ran_a_gang.discard(device)
        self._choices.clear()

    def can_gather(self, gang: R, now: float) -> bool:
        return bool(self._choices_of(gang)) or now < self._expected.get(gang.selector, 0.0)

    def submit(self, request: R) -> D | None:
        device = super().submit(request)
        if not request.nproc:
            return device
        self._gangs[request] = None
        if device:
            self._gather(request, device)
        return None

    def put_back(self, request: R) -> D | None:
        if not request.nproc:
            return super().put_back(request)
        self._gangs[request] = None
        self._gathering = {request: None, **self._gathering}
        self.waiting += 1
        return None

    def ready(self, device: D) -> R | None:
        if not self._gangs:
            self._ran_a_gang.discard(device)
            return super().ready(device)
        between_gangs = device in self._ran_a_gang
        self._ran_a_gang.discard(device)
        gang = self._first_to_want(device)
        if gang and not (between_gangs and self._waits_longer(device, gang)):
            self._held[device] = None
        elif (request := super().ready(device)) and request.nproc:
            self._gather(request, device)
        else:
            return request
        return None

    def withdraw(self, device: D) -> None:
        super().withdraw(device)
        self._held.pop(device, None)

    def remove(self, request: R) -> None:
        self._gangs.pop(request, None)
        if request in self._gathering:
            del self._gathering[request]
            self.waiting -= 1
        else:
            super().remove(request)

    def resume(self, client: Hashable) -> list[tuple[D, R]]:
        placed = super().resume(client)
        for device, request in placed:
            if request.nproc:
                self._gather(request, device)
        return [(device, request) for device, request in placed if not request.nproc]

    def settle(self) -> tuple[list[D], R] | None:
        """Gives one request that now runs, with its devices by rank. Call it until it gives None."""
        while True:
            wanted: set[D] = set()
            for gang in self._gathering:
                if devices := self._take_for(gang, wanted):
                    self.remove(gang)
                    return devices, gang
            spare = next((device for device in self._held if device not in wanted), None)
            if spare is None:
                return None
            del self._held[spare]
            if request := self.ready(spare):
                return [spare], request

    def stranded(self, now: float) -> list[R]:
        singles = [request for request in super().stranded(now) if not request.nproc]
        return singles + [gang for gang in self._gangs if not self.can_gather(gang, now)]

    def __iter__(self) -> Iterator[R]:
        yield from self._gathering
        yield from super().__iter__()

    def _gather(self, gang: R, device: D) -> None:
        self._gangs[gang] = self._gathering[gang] = self._held[device] = None
        self.waiting += 1

    def _first_to_want(self, device: D) -> R | None:
        return next((g for g in self._gathering if any(device in c for c in self._choices_of(g))), None)

    def _waits_longer(self, device: D, gang: R) -> bool:
        """Whether a request in one of the device's lanes arrived before `gang`."""
        return any(
            next(iter(self._queues[client][selector])).arrival < gang.arrival
            for selector in device.selectors
            for client in self._lanes.get(selector, ())
        )

    def _take_for(self, gang: R, wanted: set[D]) -> list[D] | None:
        """The gang's devices, if enough are free of those `wanted` by earlier gangs. Else it adds its own."""
        choices = self._choices_of(gang)
        for choice in choices:
            for device in choice:
                if device in self._idle[""]:
                    super().withdraw(device)
                    self._held[device] = None
            free = [device for device in choice if device in self._held and device not in wanted]
            if len(free) >= gang.nproc:
                per_host = Counter(device.host for device in free)
                taken = sorted(free, key=lambda device: -per_host[device.host])[: gang.nproc]
                for device in taken:
                    del self._held[device]
                self._ran_a_gang.update(taken)
                return taken
        wanted.update(*choices)
        return None

    def _choices_of(self, gang: R) -> list[list[D]]:
        """The sets of registered devices, of any one of which the gang could take enough."""
        if (shape := (gang.selector, gang.nproc)) not in self._choices:
            hosts: dict[tuple[str, str], list[D]] = {}
            kinds: dict[str, list[D]] = {}
            for device in sorted(self._registered.get(gang.selector, ()), key=_as_listed):
                hosts.setdefault((device.host, kind_of(device.name)), []).append(device)
                kinds.setdefault(kind_of(device.name), []).append(device)
            fitting = [devices for devices in hosts.values() if len(devices) >= gang.nproc]
            self._choices[shape] = fitting or [d for d in kinds.values() if len(d) >= gang.nproc]
        return self._choices[shape]


def _as_listed(device: Located) -> tuple[str, int, str]:
    return device.host, len(device.name), device.name  # So cuda:2 comes before cuda:10.
