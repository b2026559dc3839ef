"""A supervisor and a client, while the broker dies and returns, and while the supervisor leaves."""

import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from opscope.broker.transport.address import ipc_endpoint, is_listening
from opscope.broker.transport.connection import ask_status
from opscope.client import BrokerLost, Client

BROKER = "from opscope.broker.server import Broker; Broker([{!r}], grace=30).serve()"
SUPERVISOR = """
import sys
from opscope.worker.devices import discover
from opscope.worker.supervision.supervisor import Supervisor
Supervisor({!r}, discover({!r})).serve()
sys.exit("numpy" in sys.modules)
"""


@pytest.fixture
def address():
    endpoint = ipc_endpoint()
    yield endpoint
    shutil.rmtree(os.path.dirname(endpoint.removeprefix("ipc://")))


@pytest.fixture
def start():
    processes = []
    yield lambda code: processes.append(subprocess.Popen([sys.executable, "-c", code])) or processes[-1]
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def start_broker(start, address, until):
    def start_and_wait():
        process = start(BROKER.format(address))
        until(lambda: is_listening(address.removeprefix("ipc://")))
        return process

    return start_and_wait


def test_a_dead_brokers_requests_fail_or_are_resent_and_everyone_rejoins(
    start, start_broker, address, gates, until
):
    start(SUPERVISOR.format(address, "cpu:0,cpu:1"))
    broker = start_broker()
    with Client(address) as client, Client(address) as idle_client:
        warm = client.options(device="cpu:1").run(os.getpid)
        resent = gates(client.options(device="cpu:0", retries=1)).reached()
        (first_run,) = resent.runs()
        queued = client.options(device="cpu:0").submit(abs, 1)
        client.workers()
        broker.kill()
        with pytest.raises(BrokerLost):
            queued.result(10)
        until(lambda: not psutil.pid_exists(first_run))
        meanwhile = client.options(device="cpu:1").submit(os.getpid)
        start_broker()
        assert resent.open().result() != first_run
        assert meanwhile.result() == idle_client.options(device="cpu:1").run(os.getpid) == warm


def test_sigterm_lets_the_running_request_finish_and_hands_on_the_rest(
    start, start_broker, address, gates, until
):
    start_broker()
    supervisor = start(SUPERVISOR.format(address, "cpu:0"))
    with Client(address) as client:
        running, waiting = gates(client).reached(), client.submit(abs, -1)
        supervisor.terminate()
        until(lambda: ask_status(address)["workers"][0]["state"] == "leaving")
        assert running.open().result() in running.runs()
        assert supervisor.wait() == 0
        start(SUPERVISOR.format(address, "cpu:7"))
        assert waiting.result() == 1
        assert waiting.info.device == "cpu:7"


@pytest.mark.cluster
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_no_request_waits_for_ever_for_a_broker_that_does_not_return(start_broker, address, how):
    broker = start_broker()
    with Client(address) as client:
        plain, retrying = client.submit(abs, 1), client.options(retries=5).submit(abs, 1)
        client.workers()
        broker.send_signal(how)
        assert isinstance(plain.exception(10), BrokerLost)
        assert isinstance(retrying.exception(12), BrokerLost)
        with pytest.raises(BrokerLost):
            client.workers()
