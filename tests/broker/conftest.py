"""A real broker on a thread, and peers that speak its protocol by hand."""

import contextlib
import itertools
import math
import threading

import pytest

from opscope.broker import protocol
from opscope.broker.server import Broker
from opscope.broker.transport.connection import Connection

_numbers = itertools.count()


class RunningBroker:
    def __init__(self, stack, endpoints=None, **settings):
        self._stack = stack
        broker = Broker(endpoints or [f"inproc://test-{next(_numbers)}"], **{"grace": 0, **settings})
        self.endpoints, self.address = broker.endpoints, broker.endpoints[0]
        self.thread = threading.Thread(target=broker.serve, daemon=True)
        self.thread.start()
        stack.callback(self.thread.join)
        stack.callback(broker.stop)

    def join(self, role, address=None, **details):
        connection = Connection(str(address or self.address), role, details)
        return self._stack.enter_context(contextlib.closing(connection))

    def client(self, address=None):
        return self.join("client", address, name="test")

    def host(self, *devices, name="host", address=None):
        """A supervisor, then a worker for each device."""
        id = str(next(_numbers))
        supervisor = self.join("supervisor", address, id=id, host=name, devices=devices, killable=True)
        return supervisor, *(
            self.join("worker", address, supervisor=id, device=device, spawn=1, pid=1) for device in devices
        )

    @staticmethod
    def submit(client, id, selector="", size=0, payload=b"work"):
        client.send((protocol.SUBMIT, id, "label", selector, math.inf, False, size, payload))

    @staticmethod
    def status(client):
        """Also shows that the broker has handled all that `client` sent before."""
        client.send((protocol.STATUS, 0))
        return client.expect(protocol.STATUS)[2]

    @staticmethod
    def echo(worker):
        _, ticket, _, _, payload = worker.expect(protocol.RUN)
        worker.send((protocol.RESULT, ticket, False, payload))


@pytest.fixture
def start_broker():
    with contextlib.ExitStack() as stack:
        yield lambda *endpoints, **settings: RunningBroker(stack, endpoints, **settings)
