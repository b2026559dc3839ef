"""A cluster's own start and end."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from opscope.broker.transport.address import Address, default_file
from opscope.broker.transport.connection import ask_status
from opscope.client import BrokerLost, Client, LocalCluster, OpscopeError, WorkerCrashed


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_client_finds_a_cluster_by_variable_or_file(shared_cluster, monkeypatch, tmp_path):
    monkeypatch.setenv("OPSCOPE_HOME", str(tmp_path))
    Address(shared_cluster.address).save(default_file())
    with Client() as client:
        assert len(client.workers()) == 2
    monkeypatch.setenv("OPSCOPE_ADDRESS", f"ipc://{tmp_path}/none")
    with pytest.raises(BrokerLost, match="nothing listens there"):
        Client()


def test_without_a_running_cluster_a_client_has_its_own_and_leaves_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("OPSCOPE_HOME", str(tmp_path))
    Address(f"ipc://{tmp_path}/killed").save(default_file())
    before = set(psutil.Process().children(recursive=True))
    with Client() as client:
        assert client.run(os.getpid) != os.getpid()
        processes = set(psutil.Process().children(recursive=True)) - before
        socket = Path(client._session.address.removeprefix("ipc://"))
        assert socket.parent.stat().st_mode & 0o777 == 0o700
    assert processes
    assert not any(map(alive, processes))
    assert not socket.parent.exists()


@pytest.mark.parametrize("victim", ["owner", "supervisor"])
def test_kill_9_leaves_no_process_file_or_shared_memory(trouble, tmp_path, until, victim):
    code = f"""
import numpy
from opscope.client import Client, LocalCluster
with LocalCluster("cpu:0") as cluster, Client(cluster.address) as client:
    held = client.run(numpy.copy, numpy.ones(1 << 20))
    client.run({trouble("start_children")!r}, {str(tmp_path / "pids")!r}, True)
"""
    (temporary := tmp_path / "t").mkdir()
    (tmp_path / "random.py").write_text("raise SystemExit('the working directory shadows Python')")
    (tmp_path / "owner").mkdir()
    (tmp_path / "owner/main.py").write_text(code)
    command, environment = [sys.executable, "owner/main.py"], {**os.environ, "TMPDIR": str(temporary)}
    with psutil.Popen(command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True) as owner:
        try:
            until((tmp_path / "pids").exists)
            processes = owner.children(recursive=True)
            assert not any(m.path.startswith("/dev/shm") for m in owner.memory_maps())
            worker = psutil.Process(int((tmp_path / "pids").read_text().split()[0]))
            (owner if victim == "owner" else worker.parent().parent()).kill()
            assert ("WorkerCrashed" in owner.stderr.read()) == (victim == "supervisor")
        finally:
            owner.kill()
    assert len(processes) == 7
    until(lambda: not any(map(alive, processes)))
    assert os.listdir(temporary) == []


@pytest.mark.parametrize("transport", ["ipc", "inproc"])
def test_an_init_file_that_fails_is_reported_at_once(tmp_path, transport):
    (tmp_path / "init.py").write_text("import no_such_back_end")
    with pytest.raises(OpscopeError, match=r"(?s)cpu:0 cannot start.*init\.py.*no_such_back_end"):
        LocalCluster("cpu:0", transport, init=tmp_path / "init.py")


def test_an_init_file_that_hangs_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setenv("OPSCOPE_MAX_START_SECONDS", "1")
    (tmp_path / "init.py").write_text("import signal; signal.pause()")
    with pytest.raises(OpscopeError, match="OPSCOPE_MAX_START_SECONDS"):
        LocalCluster("cpu:0", init=tmp_path / "init.py")


def test_a_wrong_transport_or_init_path_is_named():
    with pytest.raises(ValueError, match="no transport 'udp'"):
        LocalCluster("cpu:0", "udp")
    with pytest.raises(FileNotFoundError, match=r"missing\.py"):
        LocalCluster("cpu:0", init="missing.py")


@pytest.mark.slow
def test_a_worker_that_keeps_failing_at_start_backs_off_says_why_and_recovers(tmp_path, trouble, until):
    broken, starts = tmp_path / "broken", tmp_path / "starts"
    (tmp_path / "init.py").write_text(
        f"import os, time\nprint(time.monotonic(), file=open({str(starts)!r}, 'a'), flush=True)\n"
        f"assert not os.path.exists({str(broken)!r}), 'the driver is gone'"
    )
    with LocalCluster("cpu:0", init=tmp_path / "init.py") as cluster, Client(cluster.address) as client:
        broken.touch()
        client.submit(trouble("killed"))
        with pytest.raises(WorkerCrashed, match=r"(?s)cannot start.*the driver is gone"):
            client.run(abs, 1)
        (worker,) = ask_status(cluster.address)["workers"]
        assert worker["state"] == "failing"
        assert "the driver is gone" in worker["problem"]
        times = list(map(float, starts.read_text().split()))
        assert times[4] - times[3] >= 1
        broken.unlink()
        until(lambda: client.workers()[0].pid)
        assert client.run(abs, -1) == 1


def test_a_client_in_a_forked_child_says_so_and_harms_no_one(client):
    if (child := os.fork()) == 0:
        try:
            client.run(abs, 1)
        except RuntimeError as error:
            client.close()
            os._exit(0 if "fork" in str(error) else 1)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert client.run(abs, -1) == 1
