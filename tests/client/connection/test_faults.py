"""What happens to requests when real processes crash, hang and are killed."""

import concurrent.futures
import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

from opscope.broker.transport.connection import ask_status
from opscope.client import Client, DeadlineExceeded, LocalCluster, RemoteError, WorkerCrashed
from opscope.client.request import Request


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPSCOPE_MAX_STALL_SECONDS", "2")
        cluster = LocalCluster("cpu:0")
    with cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster.address) as client:
        yield client


@pytest.fixture
def other_client(cluster):
    """Runs code in a process of its own, which has `client`."""
    processes = []

    def start(code):
        prelude = f"from opscope.client import Client; client = Client({cluster.address!r})\n"
        command = [sys.executable, "-c", prelude + code]
        processes.append(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.mark.parametrize(
    ("job", "signal_name", "exit_code"),
    [("segfault", "SIGSEGV", None), ("killed", "SIGKILL", None), ("exit_abruptly", None, 7)],
)
def test_a_crash_names_its_cause_keeps_the_events_and_costs_no_other_request(
    client, trouble, job, signal_name, exit_code
):
    events = []
    crashing = client._send(Request("run", trouble("emit"), ([5, 1 << 20, 7], job), on_event=events.append))
    following = client.submit(os.getpid)
    with pytest.raises(WorkerCrashed, match=signal_name or "status 7") as caught:
        crashing.result()
    assert (caught.value.signal, caught.value.exit_code) == (signal_name, exit_code)
    assert ("in segfault" in caught.value.traceback) == (job == "segfault")
    assert "loop.py" not in caught.value.traceback
    assert [event.size for event in events] == [5, 1 << 20, 7]
    assert following.result() != crashing.info.pid


def test_a_worker_that_loses_its_connection_but_lives_on_is_replaced(client):
    with pytest.raises(WorkerCrashed, match="lost its connection"):
        client.run("os.execvp", "sleep", ["sleep", "300"])
    assert client.run(abs, -1) == 1


def test_sys_exit_and_a_forked_child_that_returns_are_no_crash(client):
    pid = client.run(os.getpid)
    with pytest.raises(RemoteError, match="SystemExit"):
        client.run(sys.exit, 3)
    assert client.run(lambda: (child := os.fork()) and os.waitpid(child, 0)[1]) == 0
    assert client.run(lambda: os.waitpid(os.fork() or sys.exit(5), 0)[1]) == 5 << 8
    assert client.run(os.getpid) == pid


def test_started_work_is_rerun_only_as_retries_allow_and_from_unchanged_arguments(client, trouble, tmp_path):
    retrying, zeros = client.options(retries=1), np.zeros(1 << 17)
    with pytest.raises(WorkerCrashed):
        retrying.run(trouble("crash_at_first"), tmp_path, 3, zeros)
    assert len(os.listdir(tmp_path)) == 2
    assert (retrying.run(trouble("crash_at_first"), tmp_path, 3, zeros) == 1).all()


def test_work_that_a_lost_worker_never_started_is_placed_again_with_what_was_put(client, until):
    reference = client.put(np.ones(1 << 17))
    pid = client.run(lambda _: os.getpid(), reference)
    os.kill(pid, signal.SIGSTOP)
    future = client.submit("numpy.sum", reference)
    until(lambda: client.workers()[0].busy)
    os.kill(pid, signal.SIGKILL)
    assert future.result() == 1 << 17


def test_a_deadline_frees_a_device_that_is_stuck_in_c(client, trouble):
    pid = client.run(os.getpid)
    with pytest.raises(DeadlineExceeded, match="timeout"):
        client.options(timeout=0.2).run(trouble("hold_the_gil"), 300)
    assert client.run(os.getpid) != pid
    assert not psutil.pid_exists(pid)


def test_a_timeout_does_not_count_the_wait_for_a_device(client):
    client.submit("time.sleep", 0.7)
    assert client.options(timeout=0.5).run(abs, -1) == 1


def test_a_cancel_frees_a_device_that_is_stuck_in_c(client, trouble, tmp_path, until):
    future = client.submit(trouble("hold_the_gil"), 300, tmp_path / "started")
    until((tmp_path / "started").exists)
    assert future.cancel()
    with pytest.raises(concurrent.futures.CancelledError):
        future.result()
    assert client.run(abs, -1) == 1


def test_a_cancelled_request_that_ends_at_once_spares_its_worker(client, gates):
    gate = gates(client).reached()
    gate.future.withdraw()
    gate.open()
    assert [client.run(os.getpid)] == gate.runs()


def test_ctrl_c_frees_the_device_though_the_client_lives_on(client, other_client, trouble, tmp_path, until):
    process = other_client(
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"try: client.run({trouble('hold_the_gil')!r}, 300, {str(tmp_path / 'started')!r})\n"
        "except KeyboardInterrupt: signal.pause()"
    )
    until((tmp_path / "started").exists)
    process.send_signal(signal.SIGINT)
    assert client.run(abs, -1) == 1
    assert process.poll() is None


def test_a_client_that_dies_has_its_work_cancelled(client, other_client, trouble, tmp_path, until):
    process = other_client(
        f"jobs = [client.submit({trouble('hold_the_gil')!r}, 300, f'{tmp_path}/{{n}}') for n in range(3)]\n"
        "jobs[-1].result()"
    )
    until((tmp_path / "0").exists)
    process.kill()
    assert client.run(abs, -1) == 1
    assert os.listdir(tmp_path) == ["0"]


def test_a_client_that_stops_reading_holds_a_device_once_and_not_for_ever(
    cluster, client, other_client, trouble, tmp_path, until
):
    process = other_client(
        f"jobs = [client.submit({trouble('print_for_ever')!r}, f'{tmp_path}/{{n}}') for n in range(2)]\n"
        "raise SystemExit(9 if 'OPSCOPE_MAX_STALL_SECONDS' in str(jobs[0].exception()) else 1)"
    )
    until(lambda: (tmp_path / "0").exists() and ask_status(cluster.address)["queued"])
    process.send_signal(signal.SIGSTOP)
    assert [client.run(abs, -1) for _ in range(2)] == [1, 1]
    assert os.listdir(tmp_path) == ["0"]
    process.send_signal(signal.SIGCONT)
    assert process.wait() == 9


def test_a_job_that_holds_the_gil_while_a_thread_of_its_own_waits_for_credit_has_not_stalled(
    client, trouble, tmp_path, until
):
    def read_slowly(_):
        until((tmp_path / "held").exists)

    request = Request("run", trouble("emit_beside_the_gil"), (3, tmp_path / "held"), on_event=read_slowly)
    assert client._send(request).result() is None


def test_a_poisoned_worker_is_replaced_before_its_next_request(client, trouble):
    poisoning, following = client.submit(trouble("poison")), client.submit(os.getpid)
    with pytest.raises(RemoteError, match="device-side assert"):
        poisoning.result()
    assert following.result() != poisoning.info.pid


def test_a_fresh_request_has_a_process_to_itself(client):
    before = client.submit(os.getpid)
    fresh = client.options(fresh=True).submit(lambda: (os.getpid(), np.ones(1 << 20)))
    assert len({before.result(), fresh.result()[0], client.run(os.getpid)}) == 3
    assert fresh.result()[1].all()


@pytest.mark.parametrize("victim", ["worker", "subreaper"])
def test_kill_9_leaves_none_of_a_jobs_children(client, trouble, tmp_path, until, victim):
    future = client.submit(trouble("start_children"), str(tmp_path / "pids"), True)
    until((tmp_path / "pids").exists)
    processes = [psutil.Process(int(pid)) for pid in (tmp_path / "pids").read_text().split()]
    (processes[0] if victim == "worker" else processes[0].parent()).kill()
    with pytest.raises(WorkerCrashed, match="SIGKILL"):
        future.result()
    assert not any(process.is_running() for process in processes)


@pytest.mark.cluster
def test_a_job_that_holds_the_gil_for_a_minute_is_not_taken_for_dead(trouble):
    with LocalCluster("cpu:0", "tcp") as cluster, Client(cluster.address) as client:
        assert client.run(trouble("hold_the_gil"), 60) == client.workers()[0].pid
