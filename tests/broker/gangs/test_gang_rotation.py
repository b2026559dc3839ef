import itertools
from collections import Counter
from dataclasses import dataclass

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from opscope.broker.gangs.rotation import GangRotation
from opscope.broker.rotation import kind_of, selectors_of

_arrivals = itertools.count()


@dataclass(frozen=True)
class Device:
    host: str
    name: str

    @property
    def selectors(self):
        return selectors_of(self.host, self.name)


class Request:
    def __init__(self, client="ann", selector="", nproc=0):
        self.client, self.selector, self.nproc, self.arrival = client, selector, nproc, next(_arrivals)


DEVICES = [
    Device(*label.split("/")) for label in ("a/cuda:2", "a/cuda:10", "b/cuda:2", "b/cuda:3", "b/cpu:0")
]
SELECTORS = ["", "cuda", "cpu", "cuda:2", "a/cuda:2", "b/cuda"]
CLIENTS = ["ann", "bob", "cy"]


class Pool:
    """Drives a rotation as the broker does, and checks each placement."""

    def __init__(self, devices=DEVICES):
        self.rotation = GangRotation()
        self.registered, self.free, self.waiting, self.running = set(), set(), [], {}
        for device in devices:
            self.ready(device)

    def ready(self, device):
        self.rotation.register(device)
        self.registered.add(device)
        self.free.add(device)
        self.start([device], self.rotation.ready(device))

    def submit(self, request, again=False):
        self.waiting.append(request)
        device = (self.rotation.put_back if again else self.rotation.submit)(request)
        self.start([device], device and request)
        return request

    def finish(self, request):
        for device in self.running.pop(request):
            self.ready(device)

    def start(self, devices, request):
        if request:
            self.place(devices, request)
        while self.rotation.unsettled and (placed := self.rotation.settle()):
            self.place(*placed)

    def place(self, devices, request):
        assert len(self.free.intersection(devices)) == len(devices) == max(request.nproc, 1)
        assert all(request.selector in device.selectors for device in devices)
        assert len({kind_of(device.name) for device in devices}) == 1
        if self.fits(request, lambda device: (device.host, kind_of(device.name))):
            assert len({device.host for device in devices}) == 1
        self.waiting.remove(request)
        self.free.difference_update(devices)
        self.running[request] = devices

    def fits(self, request, group=lambda device: kind_of(device.name)):
        counts = Counter(group(device) for device in self.registered if request.selector in device.selectors)
        return max(counts.values(), default=0) >= max(request.nproc, 1)


def test_a_gang_waits_for_one_host_if_it_fits_there_and_spans_hosts_if_not():
    pool = Pool()
    singles = [pool.submit(Request(selector=selector)) for selector in ("a/cuda:2", "b/cuda:2")]
    pair, three = pool.submit(Request(nproc=2)), pool.submit(Request(nproc=3))
    assert pool.waiting == [pair, three]
    pool.finish(singles[0])
    assert pool.running[pair] == DEVICES[:2]
    pool.finish(singles[1])
    pool.finish(pair)
    assert [device.host for device in pool.running[three]] == ["b", "b", "a"]


def test_a_gang_that_gathers_holds_back_no_device_that_it_cannot_use():
    pool = Pool()
    pool.submit(Request(selector="a/cuda:2"))
    gang = pool.submit(Request(nproc=4))
    assert pool.submit(Request()) in pool.running
    assert pool.waiting == [gang]


@pytest.mark.parametrize(("stream", "nproc"), [(0, 4), (4, 0), (2, 3), (3, 2)])
@pytest.mark.parametrize("client", ["ann", "bob"])
def test_no_stream_of_requests_starves_one_of_another_size(stream, nproc, client):
    pool = Pool(DEVICES[:4])
    for _ in range(6):
        pool.submit(Request(nproc=stream))
    late = pool.submit(Request(client, nproc=nproc))
    for _ in range(12):
        pool.submit(Request(nproc=stream))
        pool.finish(next(iter(pool.running)))
    assert late not in pool.waiting


class GangsAndSingleRequests(RuleBasedStateMachine):
    @initialize()
    def begin(self):
        self.pool, self.paused = Pool(), set()

    @rule(client=st.sampled_from(CLIENTS), selector=st.sampled_from(SELECTORS), nproc=st.integers(-2, 4))
    def submit(self, client, selector, nproc):
        self.pool.submit(Request(client, selector, max(nproc, 0)))

    @precondition(lambda self: self.pool.running)
    @rule(data=st.data())
    def finish(self, data):
        self.pool.finish(data.draw(st.sampled_from(list(self.pool.running))))

    @rule(device=st.sampled_from(DEVICES), for_good=st.booleans())
    def lose_or_regain(self, device, for_good):
        pool = self.pool
        request = next((request for request, devices in pool.running.items() if device in devices), None)
        if device not in pool.free and not request:
            pool.ready(device)
            return
        (pool.rotation.unregister if for_good else pool.rotation.withdraw)(device)
        pool.registered -= {device} if for_good else set()
        pool.free.discard(device)
        if request:
            pool.running[lost := Request()] = [each for each in pool.running.pop(request) if each != device]
            pool.submit(request, again=True)
            pool.finish(lost)
        pool.start([], None)

    @precondition(lambda self: self.pool.waiting)
    @rule(data=st.data())
    def cancel(self, data):
        self.pool.waiting.remove(request := data.draw(st.sampled_from(self.pool.waiting)))
        self.pool.rotation.remove(request)
        self.pool.start([], None)

    @rule(client=st.sampled_from(CLIENTS))
    def pause_or_resume(self, client):
        self.paused ^= {client}
        if client in self.paused:
            self.pool.rotation.pause(client)
            return
        for device, request in self.pool.rotation.resume(client):
            self.pool.place([device], request)
        self.pool.start([], None)

    @invariant()
    def no_request_is_lost_or_doubled(self):
        assert Counter(self.pool.rotation) == Counter(self.pool.waiting)
        assert self.pool.rotation.waiting == len(self.pool.waiting)

    @invariant()
    def a_device_is_kept_from_a_single_request_only_for_a_gang(self):
        waiting = self.pool.waiting
        for device in self.pool.free:
            if any(r.selector in device.selectors and r.client not in self.paused for r in waiting):
                assert any(r.nproc and r.selector in device.selectors for r in waiting)

    @invariant()
    def the_stranded_are_those_that_the_pool_is_too_small_for(self):
        unfit = [request for request in self.pool.waiting if not self.pool.fits(request)]
        expected = {request for request in unfit if request.nproc or request.client not in self.paused}
        assert set(self.pool.rotation.stranded(now=1)) == expected

    def teardown(self):
        """No deadlock: once the running requests end, all that the pool can serve get their turn."""
        if not hasattr(self, "pool"):
            return
        pool = self.pool
        for client in sorted(self.paused):
            self.pause_or_resume(client)
        for device in DEVICES:
            if device not in pool.free and not any(device in devices for devices in pool.running.values()):
                pool.ready(device)
        while pool.running:
            pool.finish(next(iter(pool.running)))
        assert not any(map(pool.fits, pool.waiting))


TestGangRotation = GangsAndSingleRequests.TestCase
TestGangRotation.settings = settings(max_examples=30, stateful_step_count=50)
