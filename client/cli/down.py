"""`opscope down`: stops the user's cluster, and clears up after one that was killed."""

from __future__ import annotations

import argparse
import contextlib
import socket
import time

import psutil

from opscope.client.cluster.service import access, lock
from opscope.client.cluster.service.slurm import SlurmJobs
from opscope.client.errors import CLEAN, UsageError

_PATIENCE_SECONDS = 90  # Longer than the cluster waits for its workers and for scancel.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none: OPSCOPE_HOME says which cluster is meant."""


def run(arguments: argparse.Namespace) -> int:
    if not lock.has_been_held():  # Then the home need not be writable.
        print("No cluster is running.")
        return CLEAN
    owner = lock.owner()
    if owner:
        if owner.host != socket.gethostname():
            raise UsageError(f"the cluster runs on {owner.host}; run `opscope down` there")
        with contextlib.suppress(psutil.NoSuchProcess):
            _stop(psutil.Process(owner.pid))
    with lock.hold():
        jobs = SlurmJobs()
        stopped = owner or jobs.ids
        access.remove_local_files()
        jobs.cancel()
    print("The cluster has stopped." if stopped else "No cluster is running.")
    return CLEAN


def _stop(process: psutil.Process) -> None:
    process.terminate()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while process.status() != psutil.STATUS_ZOMBIE:  # `wait` would wait for its parent to reap it too.
        if time.monotonic() > deadline:
            process.kill()
        time.sleep(0.02)
