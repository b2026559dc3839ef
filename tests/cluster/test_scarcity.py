"""A cluster that is short of shared memory, of disk or of memory."""

import os
import resource
import subprocess
import sys
from collections import Counter

import psutil
import pytest

from opscope.broker.transport.connection import ask_status
from opscope.client import Client, LocalCluster, Overloaded

pytestmark = pytest.mark.cluster

ROUND_TRIP = """
import numpy
from opscope.client import Client, OpscopeError
try:
    with Client() as client:
        print(client.run(numpy.negative, numpy.ones(1 << 23)).sum())
except (OpscopeError, OSError) as error:
    print(error)
"""


def with_a_full(folder, options, **environment):
    """What a round trip of 64 MiB prints, in a mount namespace where `folder` is a full file system."""
    if os.geteuid():
        pytest.skip("needs root, to mount")
    script = 'mount -t tmpfs -o "$1" full "$0" && { cat /dev/zero >"$0/filler" 2>/dev/null; "$2" -c "$3"; }'
    command = ["unshare", "--mount", "sh", "-c", script, folder, options, sys.executable, ROUND_TRIP]
    done = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_a_full_dev_shm_changes_nothing():
    assert with_a_full("/dev/shm", "size=64k") == "-8388608.0"


@pytest.mark.parametrize("options", ["size=64k", "size=1m,nr_inodes=4"])
def test_a_full_temporary_folder_gives_a_working_run_or_a_clear_error(tmp_path, options):
    printed = with_a_full(tmp_path, options, TMPDIR=str(tmp_path))
    assert printed == "-8388608.0" or "No space left on device" in printed


def test_a_flood_is_refused_by_a_broker_under_a_memory_cap(monkeypatch, gates):
    monkeypatch.setenv("OPSCOPE_MAX_HELD_BYTES", str(50 << 20))
    with LocalCluster("cpu:0") as cluster, Client(cluster.address) as client:
        broker = psutil.Process(ask_status(cluster.address)["pid"])
        broker.rlimit(resource.RLIMIT_DATA, (broker.memory_info().data + (400 << 20),) * 2)
        gate = gates(client).reached()
        futures = [client.submit(len, bytes(100_000)) for _ in range(10_000)]
        client.workers()
        gate.open()
        outcomes = Counter(type(future.exception() or future.result()) for future in futures)
    assert set(outcomes) == {int, Overloaded}
    assert 400 < outcomes[int] < 600
