"""Large payloads and streams, through shared memory and in chunks over TCP."""

import os
import threading
from functools import partial

import numpy as np
import psutil
import pytest

from opscope.broker.transport.connection import ask_status
from opscope.client import Client, LocalCluster, WorkerCrashed
from opscope.client.request import Request

pytestmark = pytest.mark.numpy1
MIB = 1 << 20


@pytest.fixture(scope="module")
def tcp_cluster():
    with LocalCluster("cpu:0,cpu:1", "tcp") as cluster:
        yield cluster


@pytest.fixture(params=["shared_cluster", "tcp_cluster"])
def cluster(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def client(cluster):
    with Client(cluster.address) as client:
        yield client


def segments_of(pid):
    with open(f"/proc/{pid}/maps") as maps:
        return [line for line in maps if "memfd:opscope-" in line]


@pytest.mark.parametrize("size", [2000, 128 * 1024 - 50, 128 * 1024, MIB, 20 * MIB + 1])
def test_arrays_of_any_size_come_back_equal_writable_and_aligned(client, size):
    sent = [np.random.default_rng(n).integers(0, 255, size // n, np.uint8) for n in (1, 3)]
    for got, expected in zip(client.run(lambda x: [np.add(a, 1, out=a) for a in x], sent), sent, strict=True):
        assert np.array_equal(got, expected + 1)
        assert got.flags.writeable
        assert got.ctypes.data % 16 == 0


def test_only_peers_that_use_no_tcp_share_memory(client, cluster):
    mapped = client.run(lambda x: "memfd:opscope-" in open("/proc/self/maps").read(), np.zeros(MIB))  # noqa: SIM115
    assert mapped == cluster.address.startswith("ipc://")


@pytest.mark.parametrize("size", [10, 1000, MIB])
def test_changing_an_argument_after_submit_changes_nothing(client, gates, size):
    pinned, array = client.options(device="cpu:0"), np.ones(size)
    gate = gates(pinned)
    future = pinned.submit("numpy.sum", array)
    array[:] = 0
    gate.open()
    assert future.result() == size


def test_held_results_are_never_overwritten_and_take_few_descriptors(client):
    before = psutil.Process().num_fds()
    futures = [client.submit(lambda x: x, np.full(20_000, n)) for n in range(150)]
    held = [future.result()[::2] for future in futures]
    del futures
    held += [client.run("numpy.full", 20_000, n) for n in range(150, 200)]
    assert [set(np.unique(array)) for array in held] == [{n} for n in range(200)]
    assert psutil.Process().num_fds() - before <= 200


def test_an_argument_that_a_job_keeps_is_never_overwritten(client):
    pinned = client.options(device="cpu:0")
    pinned.run(lambda x: setattr(np, "kept", x[5:]), np.full(MIB, 1))
    pinned.run(len, np.full(MIB, 2))
    assert pinned.run(lambda: vars(np).pop("kept").max()) == 1


def test_memory_is_reused_between_requests_and_freed_when_the_client_leaves(shared_cluster, until):
    with Client(shared_cluster.address) as client:
        pids = [worker.pid for worker in client.workers()]
        until(lambda: not any(map(segments_of, pids)))
        before = len(segments_of(os.getpid()))
        for _ in range(10):
            client.run(lambda x: x, np.zeros(MIB))
        assert all(len(segments_of(pid)) <= 2 for pid in pids)
        assert len(segments_of(os.getpid())) <= before + 3
    until(lambda: not any(map(segments_of, pids)), 4)


def test_events_arrive_whole_in_order_and_before_the_result(client, trouble):
    sizes, events = [5, 3 * MIB, 100_000, 0, 12 * MIB, *[50_000] * 300], []
    assert client._send(Request("run", trouble("emit"), (sizes,), on_event=events.append)).result()
    assert [event.size for event in events] == sizes
    assert all((event == number % 251).all() for number, event in enumerate(events))


def test_a_slow_reader_slows_its_own_job_and_no_other(client, cluster, trouble):
    go_on, reached = threading.Event(), threading.Event()
    broker = psutil.Process(ask_status(cluster.address)["pid"])
    before = broker.memory_info().rss
    request = Request(
        "run", trouble("emit"), ([100_000] * 600,), on_event=lambda _: reached.set() or go_on.wait()
    )
    future = client._send(request)
    try:
        reached.wait()
        assert client.run("time.sleep", 0.5) is None
        assert sum(worker.busy for worker in client.workers()) == 1
        assert broker.memory_info().rss - before < 30 * MIB
    finally:
        go_on.set()
    assert future.result() == 600


def streamed(sizes):
    return b"".join(bytes([number % 251]) * size for number, size in enumerate(sizes))


def gathering(trouble, received, *args, wait=lambda: None):
    """A request whose streamed bytes and counts go to `received`."""

    def take(data, count):
        wait()
        received.append((bytes(data), count))

    return Request("run", trouble("stream"), args, on_stream=take)


def test_streamed_bytes_arrive_in_order_and_before_the_result(client, trouble):
    for sizes in ([5, 3 * MIB + 1, 0, 20 * MIB, *[50_001] * 300, 1], [7, 1]):
        received = []
        assert client._send(gathering(trouble, received, sizes)).result() == len(sizes)
        data, counts = zip(*received, strict=True)
        assert b"".join(data) == streamed(sizes)
        assert (sorted(counts), counts[-1]) == (list(counts), len(sizes) - 1)


def test_a_ring_is_reused_and_freed_when_the_client_leaves(shared_cluster, trouble, until):
    with Client(shared_cluster.address) as client:
        pinned = client.options(device="cpu:0")
        pid = pinned.run(os.getpid)
        until(lambda: not segments_of(pid))
        for _ in range(3):
            pinned._send(gathering(trouble, [], [MIB])).result()
        assert len(segments_of(pid)) == 1
    until(lambda: not segments_of(pid), 4)


def test_a_slow_reader_of_a_stream_holds_its_job_one_window_ahead(client, trouble, tmp_path, until):
    sizes, received, go_on = [MIB - 8192] * 30, [], threading.Event()
    future = client._send(gathering(trouble, received, sizes, None, str(tmp_path), wait=go_on.wait))
    try:
        until((tmp_path / "7").exists)
        assert client.run("time.sleep", 0.2) is None
        assert len(os.listdir(tmp_path)) == 8
    finally:
        go_on.set()
    assert future.result() == 30
    assert b"".join(data for data, _ in received) == streamed(sizes)


@pytest.mark.parametrize("transport", ["ipc", "tcp"])
def test_a_crash_loses_no_streamed_bytes(transport, trouble):
    sizes, received = [5, 300_000, 7, 1], []
    with LocalCluster("cpu:0", transport) as cluster, Client(cluster.address) as client:
        error = client._send(gathering(trouble, received, sizes, "killed")).exception()
    assert isinstance(error, WorkerCrashed)
    assert b"".join(data for data, _ in received) == streamed(sizes)


def test_credit_for_a_lost_run_does_not_let_its_rerun_overtake_the_reader(trouble, tmp_path, until):
    sizes, received, go_on = [MIB - 8192] * 30, [], threading.Event()

    def take(data, _):
        go_on.wait()
        received.append(bytes(data))

    def restart():
        received.clear()
        client.run("time.sleep", 0.2)

    with LocalCluster("cpu:0,cpu:1") as cluster, Client(cluster.address) as client:
        args = sizes, str(tmp_path / "crashed"), str(tmp_path)
        request = Request(
            "run", trouble("stream_again_after_a_crash"), args, on_stream=take, on_retry=restart
        )
        future = client.options(retries=1)._send(request)
        try:
            until((tmp_path / "7").exists)
        finally:
            go_on.set()
        assert future.result() == 30
    is_intact = b"".join(received) == streamed(sizes)
    assert is_intact


def test_a_stream_goes_in_chunks_where_its_ring_cannot_be_opened(shared_cluster, trouble, monkeypatch):
    monkeypatch.setattr("opscope.broker.shm.segments._MOST_SHARED", 0)
    sizes, received = [5, 20 * MIB, 1], []
    with Client(shared_cluster.address) as client:
        assert client._send(gathering(trouble, received, sizes)).result() == 3
    assert b"".join(data for data, _ in received) == streamed(sizes)


def test_a_reader_that_raises_ends_its_request_with_that_error(client, trouble):
    request = Request("run", trouble("emit"), ([1, 2, 3],), on_event=lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        client._send(request).result()


def test_a_put_value_goes_to_each_worker_once(client):
    weights = np.arange(MIB)
    reference = client.put({"weights": weights, "uses": []})
    weights[:] = 0

    def use(nested):
        nested[0]["uses"].append(1)
        return len(nested[0]["uses"]), nested[0]["weights"][-1]

    assert [client.run(use, [reference]) for _ in range(4)] == [(n, MIB - 1) for n in (1, 1, 2, 2)]


def test_a_put_value_can_be_called_and_can_hold_another(client):
    assert client.run(client.put(partial(pow, client.put(2))), 5) == 32


@pytest.mark.parametrize("ending", ["release", "unreachable", "close"])
def test_a_put_value_is_freed_on_the_worker(client, cluster, tmp_path, until, ending):
    def watch(value):
        __import__("weakref").finalize(value, os.mkdir, tmp_path / "freed")

    reference = client.put(np.zeros(MIB))
    client.run(watch, reference)
    assert not (tmp_path / "freed").exists()
    if ending == "unreachable":
        del reference
    else:
        (reference.release if ending == "release" else client.close)()
    until((tmp_path / "freed").exists)


def test_a_released_value_serves_the_requests_already_submitted_and_no_more(client, cluster, gates):
    pinned = client.options(device="cpu:0")
    gate = gates(pinned)
    with client.put(np.ones(MIB)) as reference:
        future = pinned.submit("numpy.sum", reference)
        with Client(cluster.address) as other, pytest.raises(ValueError, match="another client"):
            other.submit(len, reference)
    gate.open()
    assert future.result() == MIB
    with pytest.raises(ValueError, match="released"):
        client.submit(len, reference)


@pytest.mark.cluster
@pytest.mark.timeout(600)
@pytest.mark.parametrize(("transport", "gib_needed"), [("ipc", 12), ("tcp", 17)])
def test_5_gib_make_the_round_trip(transport, gib_needed):
    if psutil.virtual_memory().available < gib_needed << 30:
        pytest.skip(f"needs {gib_needed} GiB of free memory")
    sent = np.zeros(5 << 30, np.uint8)  # Untouched pages take no memory.
    marks = np.linspace(0, sent.size - 1, 250).astype(np.int64)
    sent[marks] = np.arange(1, 251)
    with LocalCluster("cpu:0", transport) as cluster, Client(cluster.address) as client:
        got = client.run(lambda x: x, sent)
        assert psutil.Process(ask_status(cluster.address)["pid"]).memory_info().rss < 200 * MIB
    assert got.shape == sent.shape
    assert np.array_equal(got[marks], sent[marks])
    assert np.count_nonzero(got) == len(marks)
