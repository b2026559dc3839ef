"""A client or a job that forks."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from opscope.client import Client, LocalCluster

SIZES = [100, 10_000, 1_000_000]


def in_a_child(call):
    """The exit status of a forked child that makes the call."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        os._exit(call() or 0)
    finally:
        os._exit(1)


@pytest.mark.parametrize("size", SIZES)
def test_a_result_is_private_memory(client, size):
    result = client.run("numpy.zeros", size)
    assert in_a_child(lambda: result.fill(1)) == 0
    assert not result.any()


@pytest.mark.parametrize("size", SIZES)
def test_a_childs_result_outlasts_the_parents_writes_and_later_requests(client, size):
    result, (wait, go) = client.run("numpy.zeros", size), os.pipe()
    if not (child := os.fork()):
        os._exit(int(not os.read(wait, 1) or result.any()))
    result[::2] = 1
    del result
    client.run("numpy.ones", size)
    os.write(go, b".")
    assert os.waitpid(child, 0)[1] == 0
    os.close(wait)
    os.close(go)


@pytest.mark.parametrize("size", SIZES)
def test_an_argument_is_private_memory(client, size):
    def job(argument):
        if child := os.fork():
            return os.waitpid(child, 0)[1], argument.any()
        argument.fill(1)
        os._exit(0)

    assert client.run(job, np.zeros(size)) == (0, False)


def test_an_argument_that_a_jobs_child_holds_is_never_overwritten(one):
    def start(argument):
        wait, go = os.pipe()
        if not (child := os.fork()):
            os._exit(int(not os.read(wait, 1) or argument.any()))
        os.close(wait)
        return child, go

    def finish(_, child, go):
        os.write(go, b".")
        os.close(go)
        return os.waitpid(child, 0)[1]

    assert one.run(finish, np.ones(SIZES[-1]), *one.run(start, np.zeros(SIZES[-1]))) == 0


def test_a_child_makes_its_own_client_and_cannot_wait_on_its_parents(client, shared_cluster, gates):
    gate = gates(client)

    def child():
        for call in (gate.future.result, client.workers, lambda: client.run(abs, 1)):
            with pytest.raises(RuntimeError, match="fork"):
                call()
        client.close()
        with Client(shared_cluster.address) as own:
            return own.run(abs, -7)

    assert in_a_child(child) == 7
    assert gate.open().result()


@pytest.mark.parametrize("transport", ["ipc", pytest.param("tcp", marks=pytest.mark.cluster)])
def test_a_dead_clients_device_is_freed_though_its_child_lives(transport):
    code = (
        "import ctypes, sys, time; from opscope.client import Client\n"
        "client = Client(sys.argv[1]); future = client.submit(time.sleep, 600)\n"
        "while not future.running(): time.sleep(0.01)\n"
        "if child := ctypes.PyDLL(None).fork(): print(child, flush=True)\n"
        "ctypes.PyDLL(None).sleep(600)"
    )
    with (
        LocalCluster("cpu:0", transport) as cluster,
        Client(cluster.address) as client,
        subprocess.Popen([sys.executable, "-c", code, cluster.address], stdout=subprocess.PIPE) as parent,
    ):
        child = int(parent.stdout.readline())
        try:
            parent.kill()
            assert client.submit(abs, -1).result(60) == 1
        finally:
            os.kill(child, signal.SIGKILL)
