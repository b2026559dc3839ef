"""The link that speaks ZMTP by itself, against ZeroMQ's own ROUTER."""

import contextlib
import os
import shutil
import signal
import socket
import threading
from concurrent import futures

import pytest
import zmq

from opscope.broker.transport.address import ipc_endpoint
from opscope.broker.transport.ipc_link import IpcLink
from opscope.broker.transport.link import Ended

PATIENCE = 30


@pytest.fixture
def path():
    path = ipc_endpoint().removeprefix("ipc://")
    yield path
    shutil.rmtree(os.path.dirname(path))


@pytest.fixture
def router(path):
    with zmq.Context() as context, context.socket(zmq.ROUTER) as router:
        router.linger, router.sndhwm, router.rcvhwm = 0, 0, 4
        router.bind(f"ipc://{path}")
        yield router


@pytest.fixture
def link(path, router):
    link = IpcLink(path, PATIENCE)
    yield link
    link.close(None)


@pytest.fixture
def route(link, router):
    link.send(b"hello", None)
    return router.recv_multipart()[0]


@pytest.fixture
def quiet_pipe():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield ours.fileno()


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr("opscope.broker.transport.link.HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr("opscope.broker.transport.link.SILENCE_SECONDS", 0.5)


@contextlib.contextmanager
def impostor(path, says):
    """Something else that listens at `path`, and never reads."""
    with socket.socket(socket.AF_UNIX) as server, contextlib.ExitStack() as stack:
        server.bind(path)
        server.listen()
        thread = threading.Thread(target=lambda: stack.enter_context(server.accept()[0]).sendall(says))
        thread.start()
        yield
        thread.join()


@pytest.mark.parametrize("size", [0, 1, 255, 256, 65_527, 65_536, 3_000_000])
def test_frames_of_any_size_pass_both_ways(link, router, route, size):
    data = os.urandom(size)
    link.send(data, None)
    link.send(b"with data", memoryview(data))
    assert [router.recv_multipart() for _ in range(2)] == [[route, data], [route, b"with data", data]]
    router.send_multipart([route, b"with data", data])
    router.send_multipart([route, data])
    assert (link.receive(PATIENCE), link.receive_rest()) == (b"with data", data)
    assert (link.receive(PATIENCE), link.receive_rest()) == (data, None)
    assert link.receive(0) is None


def test_waiting_ends_for_a_message_that_has_already_been_read(link, router, route, quiet_pipe):
    sent = [b"%d" % number for number in range(2000)]
    for frame in sent:
        router.send_multipart([route, frame])
    received = []
    while len(received) < len(sent):
        assert not link.wait(quiet_pipe, 1000)
        received += filter(None, [link.receive(0)])
    assert received == sent


def test_a_sender_waits_for_a_broker_that_is_behind(link, router):
    sent = [bytes([number]) * 100_000 for number in range(100)]
    with futures.ThreadPoolExecutor(1) as pool:
        sending = pool.submit(lambda: [link.send(frame, None) for frame in sent])
        with pytest.raises(futures.TimeoutError):
            sending.result(0.2)
        assert [router.recv_multipart()[1] for _ in sent] == sent
        sending.result()


def test_what_was_sent_before_an_end_is_read(link, router, route):
    router.send_multipart([route, b"last words"])
    router.close(linger=PATIENCE * 1000)
    assert link.receive(PATIENCE) == b"last words"
    with pytest.raises(Ended, match="closed"):
        link.receive(PATIENCE)
    with pytest.raises(Ended, match="closed"):
        link.send(b"too late", None)


def test_exceptions_from_signals_never_tear_a_message(link, router, route):
    frame, armed, interrupts, done = os.urandom(300_000), [], [], threading.Event()

    def interrupt(*_):
        if armed:
            interrupts.append(armed.pop())
            raise TimeoutError

    def echo_and_signal():
        while not done.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR2)
            if router.poll(1):
                router.send_multipart(router.recv_multipart())

    earlier, thread = signal.signal(signal.SIGUSR2, interrupt), threading.Thread(target=echo_and_signal)
    thread.start()
    try:
        received = set()
        while len(interrupts) < 300:
            with contextlib.suppress(TimeoutError):
                armed.append(True)
                link.send(frame, None)
                received.add(bytes(link.receive(PATIENCE)))
                armed.clear()
        link.send(b"end", None)
        received.update(map(bytes, iter(lambda: link.receive(PATIENCE), b"end")))
    finally:
        done.set()
        thread.join()
        signal.signal(signal.SIGUSR2, earlier)
    assert received == {frame}


def test_a_broker_that_only_answers_heartbeats_is_alive(link, hasty):
    assert [link.receive(0.04) for _ in range(20)] == [None] * 20


def test_a_broker_that_is_slow_to_shake_hands_is_sent_no_heartbeat(path, monkeypatch):
    """ZeroMQ hangs up on a command that comes before it has sent its own READY."""
    monkeypatch.setattr("opscope.broker.transport.link.HEARTBEAT_SECONDS", 0.01)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path)
        server.listen()
        with pytest.raises(Ended, match="no answer"):
            IpcLink(path, 0.2)
        with server.accept()[0] as peer:
            assert b"PING" not in peer.recv(1 << 16)


@pytest.mark.parametrize("doing", ["receive", "wait", "send"])
def test_a_broker_that_has_fallen_silent_is_given_up(path, hasty, quiet_pipe, doing):
    arguments = {"receive": (0.1,), "wait": (quiet_pipe, 0.1), "send": (bytes(1 << 20), None)}[doing]
    with impostor(path, (b"\xff" + bytes(8) + b"\x7f\x03\x01NULL").ljust(64, b"\0") + b"\x04\x06\x05READY"):
        link = IpcLink(path, PATIENCE)
        assert link.receive(0) is None
        with pytest.raises(Ended, match="fell silent"):
            for _ in range(10):
                getattr(link, doing)(*arguments)
        link.close(None)


@pytest.mark.parametrize(("says", "reason"), [(b"HTTP/1.1 400\r\n", "something else"), (b"", "no answer")])
def test_a_listener_that_is_no_broker_is_named(path, says, reason):
    with impostor(path, says), pytest.raises(Ended, match=reason):
        IpcLink(path, PATIENCE if says else 0.2)


def test_a_path_with_no_listener_or_of_no_use_is_named(path):
    with pytest.raises(Ended, match="nothing listens"):
        IpcLink(path, PATIENCE)
    with pytest.raises(ValueError, match="too long"):
        IpcLink(path + "x" * 200, PATIENCE)
