"""The promise, under any order of faults: each request is answered once, started at most once, and alone.

Each rank of a gang counts as a request, and none is sent to its worker before all have their devices.
"""

import itertools
import math
from collections import Counter
from dataclasses import dataclass, field

from hypothesis import given, settings
from hypothesis import strategies as st

from opscope.broker import protocol
from opscope.broker.gangs.dispatch import GangDispatch
from opscope.broker.hosts import Hosts, NotYet
from opscope.broker.limits import Limits
from opscope.broker.peers import Peer
from opscope.broker.transport.auth import Key

NAMES = ["cpu:0", "cpu:1", "cpu:2"]


@dataclass
class Process:
    """A worker."""

    spawn: int
    peer: Peer | None = None
    inbox: list = field(default_factory=list)
    ticket: int = 0
    busy: bool = False
    ran: int = 0
    failed_starts: int = 0
    stopped: bool = False


class World:
    """Plays the client, the supervisor and the workers, and checks what the broker sends them."""

    def __init__(self, remote):
        self.key = Key("rack", "worker", "") if remote else None
        self.dispatch = GangDispatch(self.receive, Limits(), lambda: False, first_ticket=1)
        self.hosts = Hosts(self.dispatch, lambda peer, reason: self.receive(peer, (protocol.DISMISS,)))
        self.numbers = itertools.count(1)
        self.client = self.peer("client")
        self.processes = {name: Process(1) for name in NAMES}
        self.submitted, self.cancelled, self.fresh = set(), set(), set()
        self.answers, self.starts = Counter(), Counter()
        self.outcomes, self.failures = {}, []
        self.register()
        for name in NAMES:
            self.join(name)

    def peer(self, role):
        return Peer(b"", next(self.numbers), self.key, role, {})

    def register(self):
        self.supervisor, self.leaving = self.peer("supervisor"), False
        self.hosts.add_supervisor(
            self.supervisor, {"id": "a", "host": "a", "devices": NAMES, "killable": True}
        )

    def receive(self, peer, message, data=None):
        kind = message[0]
        if kind in (protocol.DONE, protocol.FAILED):
            self.answers[message[1]] += 1
            self.outcomes[message[1]] = message[3] if kind == protocol.FAILED else "done"
            self.failures += message[4:5]
        elif kind == protocol.MEET:
            gang = peer.device.request.gang
            assert message[2:] == ("head", gang.ranks[0].ticket)
            assert all(rank.device.request is rank for rank in gang.ranks)
        elif kind == protocol.STOP and message[2] in (protocol.ANY_SPAWN, self.processes[message[1]].spawn):
            self.processes[message[1]].stopped = True
        for process in self.processes.values():
            if process.peer is peer and kind == protocol.DISMISS:
                process.peer = None
            elif process.peer is peer and kind in (protocol.RUN, protocol.OFFER, protocol.ENLIST):
                assert not process.busy
                assert not process.stopped
                assert all(waiting[0] != protocol.RUN for waiting in process.inbox)
                process.inbox.append(message)
        return not peer.gone

    def submit(self, selector, timeout=math.inf, fresh=False):
        self.submitted.add(id := next(self.numbers))
        self.fresh |= {id} if fresh else set()
        self.dispatch.submit(self.client, id, "", selector, timeout, fresh, 10, b"work")

    def submit_gang(self, name, timeout=math.inf, fresh=False):
        ids = [next(self.numbers) for _ in range(NAMES.index(name) + 1)]
        self.submitted.update(ids)
        self.fresh.update(ids if fresh else ())
        self.dispatch.submit_gang(self.client, len(ids), ids[0], "", "cpu", timeout, fresh, 10, b"work")
        return ids

    def submit_fresh_gang(self, name):
        self.submit_gang(name, timeout=0.5, fresh=True)

    def submit_fresh(self, name):
        self.submit(name, fresh=True)

    def submit_with_timeout(self, _):
        self.submit("", timeout=0.5)

    def cancel(self, name):
        if ids := sorted(self.client.requests):
            self.cancelled.add(id := ids[-NAMES.index(name) % len(ids)])
            self.dispatch.cancel(self.client, id)

    def join(self, name):
        process, peer = self.processes[name], self.peer("worker")
        if process.peer or process.busy or process.stopped:
            return
        details = {
            "supervisor": "a",
            "device": name,
            "spawn": process.spawn,
            "pid": 1,
            "used": process.ran > 0,
        }
        try:
            device = self.hosts.add_worker(peer, details)
        except NotYet:
            return
        process.peer, process.inbox, process.failed_starts = peer, [], 0
        self.hosts.start(device)

    def advance(self, name, retire=False):
        process = self.processes[name]
        if process.busy:
            process.busy = False
            if process.peer:
                self.dispatch.result(process.peer, process.ticket, retire, b"")
        elif process.inbox:
            kind, ticket, *rest = process.inbox.pop(0)
            if kind == protocol.RUN:
                process.ticket, process.busy, process.ran = ticket, True, process.ran + 1
                self.starts[rest[1]] += 1
                assert rest[1] not in self.fresh or process.ran == 1
            elif process.peer and kind == protocol.OFFER:
                self.dispatch.accept(process.peer, ticket)
            elif process.peer:
                self.dispatch.enlisted(process.peer, ticket, "head", ticket)

    def advance_all(self, _):
        for name in NAMES:
            self.advance(name)

    def poison(self, name):
        self.advance(name, retire=True)

    def die(self, name):
        old = self.processes[name]
        failed = 0 if old.peer or old.ran or old.stopped else old.failed_starts + 2
        self.processes[name] = Process(old.spawn + 1, failed_starts=failed, stopped=self.leaving)
        if old.peer:
            old.peer.gone = True
        end = {"cause": "died", "traceback": "", "signal": "", "exit_code": 1, "failed_starts": failed}
        self.hosts.exited(self.supervisor, name, old.spawn, old.ticket, end)

    def cut_off(self, name):
        process = self.processes[name]
        if peer := process.peer:
            peer.gone, process.peer = True, None
            self.hosts.lose_worker(peer)

    def leave(self, _):
        self.leaving = True
        self.hosts.leaving(self.supervisor)

    def restart_host(self, _):
        self.hosts.lose_supervisor(self.supervisor)
        self.processes = {name: Process(1) for name in NAMES}
        self.register()

    def tick(self, _):
        self.dispatch.now += 0.3
        self.hosts.tick()
        self.dispatch.tick()

    def play(self, *steps):
        for step, name in steps:
            getattr(self, step)(name)
            self.dispatch.settle()

    def recover(self):
        for _ in range(6 * len(self.submitted) + 2):
            for name in NAMES:
                if self.processes[name].stopped:
                    self.play(("die", name))
                self.play(("join", name), ("advance", name))
            self.play(("tick", None))
            if self.leaving and self.dispatch.idle:
                self.restart_host(None)


STEPS = 3 * ["submit", "submit_gang", "advance", "advance_all", "join", "tick"] + [
    *(
        "submit_fresh",
        "submit_fresh_gang",
        "submit_with_timeout",
        "cancel",
        "poison",
        "die",
        "die",
        "cut_off",
        "leave",
        "restart_host",
    )
]


@settings(max_examples=200)
@given(st.booleans(), st.lists(st.sampled_from([*itertools.product(STEPS, NAMES)]), min_size=15, max_size=40))
def test_every_request_ends_exactly_once(remote, steps):
    world = World(remote)
    world.play(*steps)
    world.recover()
    assert world.answers == Counter(world.submitted - world.cancelled)
    assert set(world.starts.values()) <= {1}
    assert world.dispatch.idle
    assert world.dispatch.rotation.waiting == world.dispatch.queued_bytes == 0
    assert all(device.worker for device in world.dispatch.devices)


def test_a_worker_that_joins_ahead_of_the_news_of_its_predecessor_stays_in_the_rotation():
    world = World(remote=True)
    world.processes["cpu:0"] = Process(2)
    world.join("cpu:0")
    end = {"cause": "died", "traceback": "", "signal": "", "exit_code": 1, "failed_starts": 0}
    world.hosts.exited(world.supervisor, "cpu:0", 1, 0, end)
    world.submit("cpu:0")
    world.recover()
    assert world.answers == Counter(world.submitted)


def test_a_gang_that_loses_a_worker_before_it_starts_is_placed_again_whole():
    world = World(remote=True)
    ids = world.submit_gang("cpu:2")
    world.play(("tick", None), ("advance", "cpu:0"), ("advance", "cpu:1"), ("die", "cpu:2"), ("tick", None))
    assert not world.starts
    world.recover()
    assert world.outcomes == dict.fromkeys(ids, "done")


def test_a_rank_whose_worker_dies_takes_the_others_off_their_devices():
    world = World(remote=False)
    ids = world.submit_gang("cpu:2")
    world.play(("tick", None), *2 * [("advance_all", None)], ("die", "cpu:1"), *2 * [("tick", None)])
    assert [world.outcomes[id] for id in ids] == ["stopped", "crashed", "stopped"]
    assert world.processes["cpu:0"].stopped
    assert world.processes["cpu:2"].stopped


def test_ranks_that_run_out_of_time_together_are_all_named():
    world = World(remote=False)
    world.submit_gang("cpu:2", timeout=0.5)
    world.play(("tick", None), *2 * [("advance_all", None)], ("advance", "cpu:1"), *2 * [("tick", None)])
    assert sum("Ranks 0, 2 were still running" in message for message in world.failures) == 1
