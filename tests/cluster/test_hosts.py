"""A broker's host, two workers' hosts and a laptop, each at the end of a cable of its own."""

import contextlib
import os
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest

from opscope.client import Client, WorkerCrashed

pytestmark = pytest.mark.cluster

NAMES = ("east", "west", "laptop")


@pytest.fixture(scope="module")
def network(new_host, folder):
    hub, hosts = new_host(), {name: new_host() for name in NAMES}
    hub.run("opscope", "broker", "--listen", "*:7800", "--detach")
    try:
        for number, (name, host) in enumerate(hosts.items()):
            hub.run("ip", "link", "add", name, "type", "veth", "peer", "name", "cable", "netns", host.pid)
            for side, link, last in ((hub, name, 1), (host, "cable", 2)):
                side.run("ip", "address", "add", f"10.0.{number}.{last}/24", "dev", link)
                side.run("ip", "link", "set", link, "up")
            role, file = "client" if name == "laptop" else "worker", folder / f"{name}.json"
            hub.run(
                "opscope", "keys", "add", name, "--role", role, "-o", file, f"--endpoint=10.0.{number}.1:7800"
            )
            if role == "worker":
                host.start("opscope", "worker", "--address", file, "--devices", "cpu:0", "--host", name)
        yield SimpleNamespace(hub=hub, **hosts)
    finally:
        hub.run("opscope", "down")


@pytest.fixture
def client(network, folder, until):
    with Client(folder / "my home" / "cluster.json") as client:
        until(lambda: sum(bool(worker.pid) and not worker.busy for worker in client.workers()) == 2)
        yield client


@contextlib.contextmanager
def shaped(network, name, *discipline):
    """Both directions of a host's cable."""
    ends = [(network.hub, name), (getattr(network, name), "cable")]
    for side, link in ends:
        side.run("tc", "qdisc", "add", "dev", link, "root", *discipline)
    try:
        yield
    finally:
        for side, link in ends:
            side.run("tc", "qdisc", "delete", "dev", link, "root")


def cut(network, name):
    """Packets vanish, and neither end is told."""
    return shaped(network, name, "pfifo", "limit", "0")


def slowed(network, name):
    return shaped(network, name, "tbf", "rate", "5mbps", "burst", "64kb", "latency", "100ms")  # Megabytes.


def test_two_hosts_take_turns_and_can_be_named(client, network):
    futures = [client.submit(time.sleep, 0.2) for _ in range(2)]
    assert {future.exception() or future.info.host for future in futures} == {"east", "west"}
    namespace = client.options(device="west/cpu:0").run(os.readlink, "/proc/self/ns/net")
    assert namespace == os.readlink(f"/proc/{network.west.pid}/ns/net")


@pytest.mark.parametrize("retries", [0, 1])
def test_a_partition_ends_or_moves_the_work_and_then_heals(client, network, tmp_path, until, retries):
    def stuck_the_first_time(marker):
        if not marker.exists():
            marker.write_text(str(os.getpid()))
            time.sleep(600)
        return "done"

    future = client.options(retries=retries).submit(stuck_the_first_time, tmp_path / "pid")
    pid = int(until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
    [lost] = [worker.host for worker in client.workers() if worker.busy]
    with cut(network, lost):
        if retries:
            assert future.result(60) == "done" and future.info.host != lost
        else:
            assert isinstance(future.exception(60), WorkerCrashed)
        assert client.run("math.sqrt", 4) == 2
        until(lambda: not os.path.exists(f"/proc/{pid}"))  # Nobody could take its result.
    until(lambda: lost in [worker.host for worker in client.workers() if worker.pid])
    assert client.options(device=f"{lost}/cpu:0").run("math.sqrt", 9) == 3


def test_a_slow_link_carries_200_megabytes_each_way_with_no_false_death(client, network):
    pids = {worker.host: worker.pid for worker in client.workers()}
    tensor = np.random.default_rng(0).integers(0, 256, 200_000_000, np.uint8)
    with slowed(network, "east"):
        future = client.options(device="east/cpu:0").submit(np.invert, tensor)
        assert client.options(device="west/cpu:0").run("math.sqrt", 4) == 2 and not future.done()
        assert np.array_equal(future.result(), ~tensor)
    assert future.info.ran > 60, "the link was not slow"
    assert {worker.host: worker.pid for worker in client.workers()} == pids


def test_a_client_behind_a_slow_link_is_served(client, network, folder):
    program = (
        "import sys, numpy, opscope.client\n"
        "with opscope.client.Client(sys.argv[1]) as client:\n"
        "    print(client.run(numpy.invert, numpy.zeros(40_000_000, 'u1')).min())"
    )
    with slowed(network, "laptop"):
        assert network.laptop.run(sys.executable, "-c", program, folder / "laptop.json").stdout == "255\n"
