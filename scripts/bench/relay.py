"""The floor of `dispatch.py`: a client, a ROUTER/ROUTER loop and two DEALERs that echo, with no logic."""

import contextlib
import itertools
import multiprocessing
import tempfile

import zmq

WORKERS = 2


def _socket(kind, keys, server=False):
    socket = zmq.Context.instance().socket(kind)
    socket.sndhwm = socket.rcvhwm = socket.linger = 0
    if keys and server:
        socket.curve_server, socket.curve_secretkey = True, keys[1]
    elif keys:
        socket.curve_serverkey = keys[0]
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
    return socket


def _loop(endpoints, keys, bound):
    copy = not keys  # With keys it carries only large frames, for which not copying is quicker.
    front, back = sockets = [_socket(zmq.ROUTER, keys, server=True) for _ in endpoints]
    poller = zmq.Poller()
    for socket, endpoint in zip(sockets, endpoints, strict=True):
        socket.bind(endpoint)
        poller.register(socket, zmq.POLLIN)
    bound.put([socket.last_endpoint.decode() for socket in sockets])
    workers = itertools.cycle([back.recv_multipart()[0] for _ in range(WORKERS)])
    while True:
        for socket, _ in poller.poll():
            frames = socket.recv_multipart(copy=copy)
            if socket is front:
                back.send_multipart([next(workers), *frames], copy=copy)
            else:
                front.send_multipart(frames[1:], copy=copy)


def _echo(endpoint, keys):
    socket = _socket(zmq.DEALER, keys)
    socket.connect(endpoint)
    socket.send(b"ready")
    while True:
        socket.send_multipart(socket.recv_multipart(copy=not keys), copy=not keys)


class Relay:
    def __init__(self, socket, copy):
        self._socket = socket
        self._copy = copy

    def call(self, array):
        self._socket.send(array, copy=self._copy)
        return self._socket.recv(copy=self._copy)

    def burst(self, array, in_flight, count):
        for _ in range(in_flight):
            self._socket.send(array)
        for sent in range(in_flight, count + in_flight):
            self._socket.recv()
            if sent < count:
                self._socket.send(array)


@contextlib.contextmanager
def relay(curve=False):
    """Over ipc, or with `curve` over loopback TCP with keys."""
    context = multiprocessing.get_context("spawn")
    keys = zmq.curve_keypair() if curve else None
    with contextlib.ExitStack() as stack:

        def start(target, *args):
            process = context.Process(target=target, args=args, daemon=True)
            process.start()
            stack.callback(process.kill)

        folder = stack.enter_context(tempfile.TemporaryDirectory())
        bound = context.Queue()
        start(_loop, ["tcp://127.0.0.1:*" if curve else f"ipc://{folder}/{end}" for end in "ab"], keys, bound)
        front, back = bound.get()
        for _ in range(WORKERS):
            start(_echo, back, keys)
        socket = stack.enter_context(_socket(zmq.DEALER, keys))
        socket.connect(front)
        yield Relay(socket, copy=not curve)
