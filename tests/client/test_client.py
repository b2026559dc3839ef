"""The client's behaviour where no process has to die. The broker and the workers run on threads."""

import asyncio
import concurrent.futures
import logging
import os
import threading

import numpy as np
import pytest

from opscope.broker.transport.connection import ask_status
from opscope.client import Client, LocalCluster, NoSuchDevice, OpscopeError, Overloaded, RemoteError

pytestmark = pytest.mark.numpy1


@pytest.fixture
def cluster():
    with LocalCluster("cpu:2,cpu:5", "inproc") as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster.address) as client:
        yield client


def device_of(future):
    future.result()
    return future.info.device


def test_one_device_serves_every_request():
    with LocalCluster("cpu:3", "inproc") as cluster, Client(cluster.address) as client:
        assert {device_of(future) for future in [client.submit(abs, n) for n in range(20)]} == {"cpu:3"}


def test_two_idle_devices_alternate_under_their_real_ids(client):
    assert [device_of(client.submit(abs, 1)) for _ in range(4)] == ["cpu:2", "cpu:5", "cpu:2", "cpu:5"]


def test_a_busy_worker_is_out_of_the_rotation(client, gates):
    gate = gates(client).reached()
    assert [(worker.device, worker.busy) for worker in client.workers()] == [
        ("cpu:2", True),
        ("cpu:5", False),
    ]
    assert [device_of(client.submit(abs, 1)) for _ in range(3)] == ["cpu:5"] * 3
    assert device_of(gate.open()) == "cpu:2"


def test_with_all_busy_a_request_waits_for_the_first_free_device(cluster, client, gates):
    first, second = gates(client).reached(), gates(client).reached()
    waiting = client.submit(abs, -3)
    client.workers()
    status = ask_status(cluster.address)
    assert [request["label"] for request in status["queue"]] == ["abs"]
    assert all(worker["request"]["label"].endswith(":hold") for worker in status["workers"])
    assert not waiting.running()
    assert device_of(second.open()) == device_of(waiting) != device_of(first.open())
    assert waiting.info.queued > 0


def test_a_selector_is_a_kind_a_device_or_a_device_of_a_host(client):
    host = client.workers()[0].host
    for selector in ("cpu:5", f"{host}/cpu:5"):
        assert [device_of(client.options(device=selector).submit(abs, 1)) for _ in range(2)] == ["cpu:5"] * 2
    assert client.options(device="cpu").run(abs, -1) == 1


@pytest.mark.parametrize("selector", ["cuda", "cpu:0", "elsewhere/cpu:2"])
def test_a_selector_that_matches_nothing_lists_the_devices(client, selector):
    with pytest.raises(NoSuchDevice, match=f"{selector}.*cpu:2.*cpu:5"):
        client.options(device=selector).run(abs, 1)


@pytest.mark.parametrize(
    "option", [{"timeout": 0}, {"timeout": float("nan")}, {"retries": -1}, {"retries": 1.5}, {"device": 2}]
)
def test_a_bad_option_is_named(client, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        client.options(**option)


def test_options_add_up_and_leave_their_client_alone(client):
    with client.options(device="cpu:5") as view:
        assert device_of(view.options(retries=1).submit(abs, 1)) == "cpu:5"
    assert device_of(client.submit(abs, 1)) == "cpu:2"


@pytest.mark.parametrize("option", [{"timeout": 5}, {"fresh": True}])
def test_inproc_refuses_what_needs_a_kill(client, option):
    with pytest.raises(OpscopeError, match="inproc"):
        client.options(**option).run(abs, 1)
    assert [client.run(abs, -1) for _ in range(2)] == [1, 1]


def test_an_exception_arrives_with_its_traceback_and_benches_nothing(client):
    def fail():
        raise KeyError("\udc80" + "long" * 1_000_000)

    with pytest.raises(RemoteError) as caught:
        client.run(fail)
    assert caught.value.type == "KeyError"
    assert "in fail" in caught.value.traceback
    assert {device_of(client.submit(abs, 1)) for _ in range(2)} == {"cpu:2", "cpu:5"}


def test_it_is_an_executor(client):
    assert list(client.map(pow, range(50), [2] * 50)) == [n * n for n in range(50)]
    futures = [client.submit(dict, target=n) for n in range(5)]
    assert sorted(f.result()["target"] for f in concurrent.futures.as_completed(futures)) == list(range(5))

    async def through_asyncio():
        return await asyncio.get_running_loop().run_in_executor(client, abs, -4)

    assert asyncio.run(through_asyncio()) == 4


def test_threads_that_share_a_client_each_get_their_own_answers(client):
    def work(thread):
        call = client.run if thread % 2 else lambda *args: client.submit(*args).result()
        return [call(abs, -(thread * 1000 + n)) for n in range(100)]

    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        assert list(threads.map(work, range(6))) == [list(range(t * 1000, t * 1000 + 100)) for t in range(6)]


def test_a_callback_may_use_the_client(client, gates):
    gate, answer = gates(client), concurrent.futures.Future()
    gate.future.add_done_callback(lambda _: answer.set_result(client.run(abs, -2)))
    gate.open()
    assert answer.result(30) == 2


def test_shutdown_waits_for_results_and_callbacks_and_then_takes_no_more(client):
    called = []
    futures = [client.submit("time.sleep", 0.02) for _ in range(4)]
    for future in futures:
        future.add_done_callback(called.append)
    client.shutdown()
    assert set(called) == set(futures)
    with pytest.raises(RuntimeError, match="shut down"):
        client.submit(abs, 1)


def test_cancel_futures_spares_what_has_started(cluster, client, gates, until):
    running, waiting = [gates(client), gates(client)], gates(client)
    until(lambda: all(gate.future.running() for gate in running))
    until(lambda: ask_status(cluster.address)["queued"] == 1)
    client.shutdown(wait=False, cancel_futures=True)
    assert concurrent.futures.wait([waiting.future], 30).done
    until(lambda: ask_status(cluster.address)["queued"] == 0)  # The cancel is still on its way.
    assert [gate.open().result() for gate in running] == [os.getpid()] * 2
    assert waiting.future.cancelled()
    assert not waiting.runs()


def test_a_client_that_nobody_holds_still_answers_and_then_ends(cluster, until):
    before = set(threading.enumerate())
    assert Client(cluster.address).options(retries=1).submit("time.sleep", 0.05).result() is None
    until(lambda: set(threading.enumerate()) <= before)


def test_a_full_queue_gives_overloaded(monkeypatch, gates):
    monkeypatch.setenv("OPSCOPE_MAX_QUEUED_BYTES", "3000000")
    with LocalCluster("cpu:0", "inproc") as cluster, Client(cluster.address) as client:
        gate = gates(client)
        fits, too_much = (client.submit(len, np.zeros(2_000_000, np.uint8)) for _ in range(2))
        with pytest.raises(Overloaded, match="OPSCOPE_MAX_QUEUED_BYTES"):
            too_much.result()
        gate.open()
        assert fits.result() == 2_000_000


def test_a_request_or_result_past_the_limit_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("OPSCOPE_MAX_REQUEST_BYTES", "1000000")
    monkeypatch.setenv("OPSCOPE_MAX_HEADER_BYTES", "4096")
    with LocalCluster("cpu:0", "inproc") as cluster, Client(cluster.address) as client:
        for target, argument in [(len, np.zeros(200_000)), ("numpy.zeros", 200_000)]:
            with pytest.raises(OpscopeError, match="OPSCOPE_MAX_REQUEST_BYTES"):
                client.run(target, argument)
        assert client.run(str.upper, "a" * 9000) == "A" * 9000


def test_logs_name_the_request(client, caplog, until):
    with caplog.at_level(logging.DEBUG, "opscope"):
        client.run(abs, 1)
        until(lambda: ".1 (abs) ended on" in caplog.text)
    assert ".1 starts on cpu:2" in caplog.text
