"""A peer's connection, against a bare ROUTER that is bound as the broker's is."""

import contextlib
import os
import shutil
import socket
import threading
from concurrent import futures

import msgpack
import pytest

from opscope.broker import protocol
from opscope.broker.limits import Limits
from opscope.broker.transport.address import ipc_endpoint
from opscope.broker.transport.connection import Lost, connect_client
from opscope.broker.transport.listener import Listener

PATIENCE = 30
FAR_BEHIND = 20_000


@pytest.fixture
def endpoint():
    endpoint = ipc_endpoint()
    yield endpoint
    shutil.rmtree(os.path.dirname(endpoint.removeprefix("ipc://")), ignore_errors=True)


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr("opscope.broker.transport.connection._HEARTBEAT_MILLISECONDS", 50)
    monkeypatch.setattr("opscope.broker.transport.connection._SILENCE_MILLISECONDS", 700)


@pytest.fixture
def ends(endpoint):
    """The ROUTER, the route from it to a connection, and that connection."""
    with contextlib.closing(Listener([endpoint], None, Limits())) as listener:
        with futures.ThreadPoolExecutor(1) as pool:
            joining = pool.submit(connect_client, endpoint, PATIENCE)
            route, _ = listener.socket.recv_multipart()
            listener.socket.send_multipart([route, msgpack.packb((protocol.WELCOME, {}, 1))])
        with contextlib.closing(joining.result()) as connection:
            yield listener.socket, route, connection


@contextlib.contextmanager
def impostor(endpoint, says):
    """Something else that listens there, and never reads."""
    with socket.socket(socket.AF_UNIX) as server, contextlib.ExitStack() as stack:
        server.bind(endpoint.removeprefix("ipc://"))
        server.listen()
        thread = threading.Thread(target=lambda: stack.enter_context(server.accept()[0]).sendall(says))
        thread.start()
        yield
        thread.join()


@pytest.mark.parametrize("size", [1, 256, protocol.CHUNK_BYTES])
def test_raw_frames_pass_both_ways(ends, size):
    router, route, connection = ends
    note, data = (protocol.PASS, 1, b"note"), os.urandom(size)
    connection.send(note, memoryview(data))
    assert router.recv_multipart() == [route, msgpack.packb(note), data]
    router.send_multipart([route, msgpack.packb(note), data])
    router.send_multipart([route, msgpack.packb(note)])
    assert [connection.receive(PATIENCE) for _ in range(2)] == [[*note, data], [*note, None]]
    assert connection.receive(0) is None


def test_a_broker_that_is_far_behind_is_alive_and_loses_nothing(hasty, ends):
    router, _, connection = ends
    for number in range(FAR_BEHIND):
        connection.send((protocol.CANCEL, number))
    assert [connection.receive(0.25) for _ in range(5)] == [None] * 5
    assert [msgpack.unpackb(router.recv_multipart()[1])[1] for _ in range(FAR_BEHIND)] == [*range(FAR_BEHIND)]


def test_a_peer_that_is_far_behind_is_alive_and_loses_nothing(hasty, ends):
    router, route, connection = ends
    for number in range(FAR_BEHIND):
        router.send_multipart([route, msgpack.packb((protocol.CANCEL, number))])
    assert not router.poll(1200)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        for number in range(FAR_BEHIND):
            assert not connection.wait(ours.fileno(), PATIENCE)
            assert connection.receive(0) == [protocol.CANCEL, number]
    connection.send((protocol.BYE,))
    assert router.poll(PATIENCE * 1000)


def test_after_an_end_both_reading_and_sending_say_so(ends):
    router, _, connection = ends
    router.close(linger=0)
    with pytest.raises(Lost, match="closed"):
        connection.expect(protocol.DONE, PATIENCE)
    with pytest.raises(Lost, match="closed"):
        connection.send((protocol.BYE,))


def test_a_broker_that_has_fallen_silent_is_given_up(endpoint, hasty):
    greeting = (b"\xff" + bytes(8) + b"\x7f\x03\x01NULL").ljust(64, b"\0")
    ready = b"\x05READY\x0bSocket-Type\0\0\0\x06ROUTER"
    handshake = greeting + bytes((4, len(ready))) + ready
    with impostor(endpoint, handshake), pytest.raises(Lost, match="fell silent"):
        connect_client(endpoint, PATIENCE)


@pytest.mark.parametrize("says", [b"HTTP/1.1 400\r\n", b""])
def test_a_listener_that_is_no_broker_is_given_up(endpoint, says):
    with impostor(endpoint, says), pytest.raises(Lost, match="no answer"):
        connect_client(endpoint, 0.2)


def test_a_path_with_no_listener_or_of_no_use_is_named(endpoint):
    with pytest.raises(Lost, match="nothing listens"):
        connect_client(endpoint, PATIENCE)
    with pytest.raises(ValueError, match="too long"):
        connect_client(endpoint + "x" * 200, PATIENCE)
