import itertools
from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from opscope.broker.rotation import Rotation, selectors_of

_arrivals = itertools.count()


@dataclass(frozen=True)
class Device:
    host: str
    name: str

    @property
    def selectors(self):
        return selectors_of(self.host, self.name)


class Request:
    def __init__(self, client="ann", selector=""):
        self.client, self.selector, self.arrival = client, selector, next(_arrivals)


DEVICES = [Device("a", "cuda:2"), Device("a", "cuda:5"), Device("b", "cuda:2"), Device("b", "cpu:0")]
SELECTORS = ["", "cuda", "cpu", "cuda:2", "a/cuda:2", "b/cuda", "npu"]
CLIENTS = ["ann", "bob", "cy"]


def rotation_of(*devices, ready=True):
    rotation = Rotation()
    for device in devices:
        rotation.register(device)
        if ready:
            rotation.ready(device)
    return rotation


def test_clients_take_turns_however_much_one_has_queued():
    rotation = rotation_of(DEVICES[0], ready=False)
    for client, selector in [("ann", "")] * 4 + [("bob", "cuda"), ("bob", ""), ("cy", "cuda:2")]:
        rotation.submit(Request(client, selector))
    served = [rotation.ready(DEVICES[0]).client for _ in range(7)]
    assert served == ["ann", "bob", "cy", "ann", "bob", "ann", "ann"]


def test_a_request_for_a_busy_device_holds_up_no_other():
    rotation = rotation_of(*DEVICES[:2], ready=False)
    rotation.submit(Request(selector="cuda:2"))
    rotation.submit(anywhere := Request())
    assert rotation.ready(DEVICES[1]) is anywhere


def test_requests_wait_for_a_lost_device_only_while_it_is_expected():
    rotation = rotation_of(DEVICES[0], ready=False)
    rotation.submit(request := Request(selector="cuda"))
    rotation.unregister(DEVICES[0], expected_until=10)
    assert rotation.stranded(now=9) == []
    assert rotation.stranded(now=10) == [request]


class RotationAgainstAList(RuleBasedStateMachine):
    """The model keeps plain lists and searches them."""

    def __init__(self):
        super().__init__()
        self.rotation = Rotation()
        self.registered, self.paused = set(), set()
        self.idle, self.waiting, self.running = [], [], {}

    def eligible(self, device):
        return [r for r in self.waiting if r.selector in device.selectors and r.client not in self.paused]

    def offer(self, request, method):
        self.waiting = sorted([*self.waiting, request], key=lambda r: r.arrival)
        expected = next((device for device in self.idle if request in self.eligible(device)), None)
        assert method(request) == expected
        if expected:
            self.place(request, expected)

    def place(self, request, device):
        assert device not in self.running
        assert request is next(r for r in self.eligible(device) if r.client == request.client)
        self.waiting.remove(request)
        self.running[device] = request
        self.idle = [other for other in self.idle if other != device]

    @rule(client=st.sampled_from(CLIENTS), selector=st.sampled_from(SELECTORS))
    def submit(self, client, selector):
        self.offer(Request(client, selector), self.rotation.submit)

    @rule(device=st.sampled_from(DEVICES))
    def become_ready(self, device):
        if device in self.idle:
            return
        self.rotation.register(device)
        self.registered.add(device)
        self.running.pop(device, None)
        if request := self.rotation.ready(device):
            self.place(request, device)
        else:
            self.idle.append(device)

    @rule(device=st.sampled_from(DEVICES), for_good=st.booleans())
    def lose(self, device, for_good):
        (self.rotation.unregister if for_good else self.rotation.withdraw)(device)
        self.registered -= {device} if for_good else set()
        self.idle = [other for other in self.idle if other != device]
        if request := self.running.pop(device, None):
            self.offer(request, self.rotation.put_back)

    @precondition(lambda self: self.waiting)
    @rule(data=st.data())
    def cancel(self, data):
        self.rotation.remove(self.waiting.pop(data.draw(st.integers(0, len(self.waiting) - 1))))

    @rule(client=st.sampled_from(CLIENTS))
    def pause_or_resume(self, client):
        self.paused ^= {client}
        if client in self.paused:
            self.rotation.pause(client)
        else:
            for device, request in self.rotation.resume(client):
                assert device in self.idle
                self.place(request, device)

    @invariant()
    def no_idle_device_could_serve_a_waiting_request(self):
        assert not any(map(self.eligible, self.idle))

    @invariant()
    def no_request_is_lost_or_doubled(self):
        assert sorted(self.rotation, key=lambda r: r.arrival) == self.waiting
        assert self.rotation.waiting == len(self.waiting)

    @invariant()
    def the_stranded_are_those_that_no_device_matches(self):
        served = {selector for device in self.registered for selector in device.selectors}
        expected = {r for r in self.waiting if r.selector not in served and r.client not in self.paused}
        assert set(self.rotation.stranded(now=1)) == expected


TestRotation = RotationAgainstAList.TestCase
TestRotation.settings = settings(max_examples=60, stateful_step_count=60)
