"""up, down, status, broker, worker and keys, through the installed command."""

import json
import re
import signal
import stat
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import psutil
import pytest

from opscope.client import Client, OpscopeError

OPSCOPE = Path(sys.executable).with_name("opscope")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Too long for a socket's path, and with a space."""
    folder = tmp_path / ("my home" + "e" * 80)
    monkeypatch.setenv("OPSCOPE_HOME", str(folder))
    yield folder
    if (folder / "cluster.json").exists():
        subprocess.run([OPSCOPE, "down"], capture_output=True, check=True)


@pytest.fixture
def start(tmp_path):
    """Starts a command that keeps running."""
    started = []

    def start(*words):
        started.append(subprocess.Popen([OPSCOPE, *words], cwd=tmp_path, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=30)


def wait_for_line(process, word):
    assert any(word in line for line in process.stdout), f"it ended without saying {word}"


def family(pid):
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def wait_until_gone(processes, seconds=10):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + seconds
    while left := list(filter(running, processes)):
        assert time.monotonic() < deadline, left
        time.sleep(0.02)


def test_a_detached_cluster_serves_shows_its_work_and_leaves_nothing(cli, home, until):
    up = cli("up", "--devices", "cpu:3", "--detach", "--metrics", "0")
    assert up.returncode == 0 and "cpu:3" in up.stdout and str(home / "cluster.json") in up.stdout
    assert "already running" in cli("up", "--devices", "cpu:0").stderr
    socket = Path(json.loads((home / "cluster.json").read_text())["endpoint"].removeprefix("ipc://"))

    def nap():
        time.sleep(60)

    nap.__name__ = "nap\x1b[2J"
    with Client() as client:
        futures = [client.submit(nap), client.submit("math.sqrt", 4)]
        until(futures[0].running)
        status = json.loads(cli("status", "--json").stdout)
        assert [(w["device"], w["state"]) for w in status["workers"]] == [("cpu:3", "busy")]
        shown = cli("status").stdout
        assert re.search(r"cpu:3 .* busy .* nap\\x1b\[2J", shown) and re.search(
            r"1 waiting\n.*\n.*math.sqrt", shown
        )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        metrics = direct.open(re.search(r"http://127\S+", up.stdout)[0]).read().decode()
        assert "opscope_queued_requests 1.0" in metrics and 'requests_total{event="submitted"} 2.0' in metrics
        assert re.search(r'opscope_worker_state{device="cpu:3",.*state="busy"} 1', metrics)

        processes = family(status["pid"])
        assert cli("down").stdout == "The cluster has stopped.\n"
        wait_until_gone(processes, seconds=0)
        assert all(isinstance(future.exception(30), OpscopeError) for future in futures)
    assert not (home / "cluster.json").exists() and not socket.parent.exists()
    assert cli("down").stdout == "No cluster is running.\n"
    stopped = cli("status")
    assert stopped.returncode == 3 and "opscope up" in stopped.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_cluster_in_the_foreground_takes_its_processes_with_it(start, cli, home, number):
    up = start("up", "--devices", "cpu:0")
    wait_for_line(up, "Stop:")
    socket = Path(json.loads((home / "cluster.json").read_text())["endpoint"].removeprefix("ipc://"))
    processes = family(up.pid)
    up.send_signal(number)
    assert up.wait(30) == (0 if number == signal.SIGINT else -number)
    wait_until_gone(processes)
    if number == signal.SIGKILL:
        assert cli("down").returncode == 0
    assert not (home / "cluster.json").exists() and not socket.parent.exists()


def test_a_killed_supervisor_is_replaced(start):
    up = start("up", "--devices", "cpu:0")
    wait_for_line(up, "Stop:")
    with Client() as client:
        [supervisor] = psutil.Process(up.pid).children()
        processes = family(supervisor.pid)
        supervisor.kill()
        wait_until_gone(processes)
        assert client.options(retries=1).run("math.sqrt", 4) == 2


def test_a_worker_that_cannot_start_is_explained(cli, tmp_path, home):
    (tmp_path / "init.py").write_text("raise RuntimeError('no driver')")
    up = cli("up", "--devices", "cpu:0", "--init", "init.py", "--detach")
    assert up.returncode == 2 and "no driver" in up.stderr and not (home / "cluster.json").exists()


def test_keys_admit_a_worker_and_a_client_until_revoked(cli, start, tmp_path, until):
    assert "--listen" in cli("keys", "add", "ann").stderr
    wait_for_line(start("broker", "--listen", "localhost:0"), "Stop:")
    cli("keys", "add", "ann")
    cli("keys", "add", "rack1", "--role", "worker", "-o", "worker.json")
    assert stat.S_IMODE((tmp_path / "ann.json").stat().st_mode) == 0o600
    listed = [line.split()[:2] for line in cli("keys", "list").stdout.splitlines()]
    assert listed == [["ann", "client"], ["rack1", "worker"]]

    refused = cli("worker", "--address", "ann.json", "--devices", "cpu:0")
    assert refused.returncode == 2 and "cannot join as a worker" in refused.stderr
    worker = start("worker", "--address", "worker.json", "--devices", "cpu:0", "--host", "rack1")
    with Client(tmp_path / "ann.json") as client:
        until(client.workers)
        last = client.submit(time.sleep, 0.5)
        until(lambda: last.running() or last.done())
        worker.terminate()
        assert last.result(30) is None and last.info.host == "rack1" and worker.wait(30) == 0

    cli("keys", "revoke", "ann")
    rejected = cli("status", "--address", "ann.json")
    assert rejected.returncode == 2 and "not admitted" in rejected.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["up", "--listen", "7800"], "is not HOST:PORT"),
        (["up", "--", "--gres=gpu:1"], "add --slurm N"),
        (["up", "--slurm", "1", "--listen", "127.0.0.1:0"], "sbatch is not on PATH"),
        (["worker", "--address", "missing.json"], "there is no connection file"),
    ],
)
def test_a_mistake_gets_one_line(cli, words, message):
    done = cli(*words, PATH="")
    assert done.returncode == 2 and message in done.stderr and done.stderr.count("\n") == 1


def test_status_imports_no_numpy(cli, shared_cluster):
    done = cli("status", "--address", shared_cluster.address, PYTHONPROFILEIMPORTTIME="1")
    assert "cpu:1" in done.stdout and "msgpack" in done.stderr and "numpy" not in done.stderr
