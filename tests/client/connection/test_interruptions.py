"""Cancels, and signals' handlers that raise or use the client while it is at work."""

import contextlib
import itertools
import os
import signal
import sys
import threading
import time
from concurrent import futures

import pytest

from opscope.client import Client, LocalCluster


class Interruption(BaseException):
    pass


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster("cpu:0") as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster.address) as client:
        client.run(abs, 1)
        yield client


@contextlib.contextmanager
def at_step(step, handler):
    """Calls `handler` where Python might run that of a signal: as a function starts, or a C call ends."""
    steps, reached = itertools.count(), []

    def watch(frame, event, _):
        in_the_call = frame.f_code.co_filename not in (__file__, contextlib.__file__)
        if event in ("call", "c_return") and in_the_call and next(steps) == step:
            reached.append(True)
            handler()

    sys.setprofile(watch)
    try:
        yield reached
    finally:
        sys.setprofile(None)


def interrupt():
    raise Interruption


CALLS = {
    "run": lambda client: client.run(abs, -1),
    "result": lambda client: client.submit(abs, -1).result(),
    "cancel": lambda client: client.submit(abs, -1).cancel() in (True, False),
    "workers": lambda client: len(client.workers()),
}


@pytest.mark.parametrize("call", CALLS)
def test_an_exception_at_any_step_of_a_call_leaves_the_client_working(client, call):
    for step in itertools.count():
        with contextlib.suppress(Interruption), at_step(step, interrupt) as reached:
            CALLS[call](client)
        assert client.submit(abs, -step).result(30) == step
        if not reached:
            break
    assert step > 10


@pytest.mark.parametrize("call", ["run", "result", "workers"])
def test_a_handler_may_use_the_client_at_any_step_of_a_call(client, call):
    answers = []
    for step in itertools.count():
        with at_step(step, lambda: answers.append(client.submit(abs, -2).result(30))) as reached:
            assert CALLS[call](client) == 1
        if not reached:
            break
    assert answers == [2] * step


def test_a_handler_may_close_the_client_at_any_step_of_a_call(cluster):
    for step in itertools.count(0, 3):
        with Client(cluster.address) as client, at_step(step, client.close) as reached:
            try:
                assert client.run(abs, -1) == 1
            except RuntimeError as error:
                assert "shut down" in str(error)
        if not reached:
            break


WAITS = {
    "run": (TimeoutError, lambda client, *job: client.run(*job)),
    "result": (futures.TimeoutError, lambda client, *job: client.submit(*job).result(100)),
    "exception": (SystemExit, lambda client, *job: client.submit(*job).exception()),
    "close": (Interruption, lambda client, *job: (client.submit(*job), client.close())),
}


@pytest.mark.parametrize("wait", WAITS)
def test_any_exception_that_leaves_a_wait_frees_the_device(cluster, client, trouble, tmp_path, until, wait):
    kind, call = WAITS[wait]

    def handler(*_):
        raise kind

    def send_signal():
        until((tmp_path / "started").exists)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR2)

    earlier = signal.signal(signal.SIGUSR2, handler)
    threading.Thread(target=send_signal).start()
    try:
        with pytest.raises(kind):
            call(client, trouble("hold_the_gil"), 300, tmp_path / "started")
    finally:
        signal.signal(signal.SIGUSR2, earlier)
    with Client(cluster.address) as other:
        assert other.submit(abs, -1).result(60) == 1


def test_a_waits_own_timeout_cancels_nothing(client, gates):
    gate = gates(client)
    for wait in (gate.future.result, gate.future.exception):
        with pytest.raises(futures.TimeoutError):
            wait(0.01)
    assert gate.open().result()


def test_no_request_starts_after_its_cancel_has_returned(client, tmp_path):
    started = {}
    for number in range(100):
        future = client.submit(os.mkdir, tmp_path / str(number))
        time.sleep(number % 10 / 20_000)
        if future.cancel():
            started[number] = (tmp_path / str(number)).exists()
    client.run(abs, 1)
    assert started
    assert started == {number: (tmp_path / str(number)).exists() for number in started}


def test_a_request_that_a_suspended_worker_holds_does_not_start_after_its_cancel(client, tmp_path, until):
    pid = client.run(os.getpid)
    os.kill(pid, signal.SIGSTOP)
    future = client.submit(os.mkdir, tmp_path / "started")
    until(future.running)
    assert future.cancel()
    assert client.run(os.getpid) != pid
    assert not (tmp_path / "started").exists()


def test_requests_that_are_cancelled_in_their_order_do_not_run_one_after_another(client, tmp_path):
    def job(number):
        (tmp_path / str(number)).touch()
        time.sleep(0.1)

    for future in [client.submit(job, number) for number in range(20)]:
        future.cancel()
    assert len(os.listdir(tmp_path)) < 10
