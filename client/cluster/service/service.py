"""The user's broker, with the workers of this host or the Slurm jobs that come and go with it."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opscope.broker.server import Broker
from opscope.broker.transport.address import Address, default_file, home
from opscope.broker.transport.connection import ask_status
from opscope.client.cluster.service import access, lock
from opscope.client.cluster.service.access import Listen
from opscope.client.cluster.service.slurm import SlurmJobs, job_of
from opscope.client.cluster.subprocess_main import serve_supervisor, stop_process
from opscope.client.errors import BrokerLost, Refused
from opscope.worker.devices import Device
from opscope.worker.launch import python_command

_TICK_SECONDS = 0.25
_READY_TICK_SECONDS = 0.05
_FIRST_SQUEUE_PAUSE, _LONGEST_SQUEUE_PAUSE = 2.0, 60.0
_PENDING_SECONDS = 30.0

log = logging.getLogger("opscope.broker")


def log_file() -> Path:
    return home() / "cluster.log"


class Service(contextlib.ExitStack):
    """Leaving the block stops whatever was started. SIGINT, SIGTERM and SIGHUP make `stopping` true."""

    def __init__(self) -> None:
        super().__init__()
        self.stopping = False
        self.address = str(default_file().absolute())
        self.endpoint: str | None = None
        """Where other hosts connect, if they can."""
        self._supervisor: subprocess.Popen[bytes] | None = None
        self._awaits_jobs = False
        self._squeue_at, self._squeue_pause = 0.0, _FIRST_SQUEUE_PAUSE

    def start_broker(self, listen: Listen | None) -> None:
        self.enter_context(lock.hold())
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As `nohup` asks.
                signal.signal(number, lambda *_: setattr(self, "stopping", True))
        access.remove_local_files()
        self.callback(access.remove_local_files)
        self.jobs = SlurmJobs()
        endpoints = [access.local_endpoint(), *([listen.to_bind()] if listen else [])]
        self._broker = Broker(endpoints, access.keyring() if listen else None, expecting=self._expects_jobs)
        self._thread = threading.Thread(target=self._broker.serve, name="opscope-broker")
        self._thread.start()
        self.callback(self._thread.join)
        self.callback(self._broker.stop)
        self.callback(self.jobs.cancel)
        if listen:
            self.endpoint = listen._replace(
                port=int(self._broker.endpoints[1].rpartition(":")[2])
            ).to_connect()
            access.announce(self.endpoint)
        Address(self._broker.endpoints[0]).save(self.address)

    def start_workers(self, devices: Sequence[Device], init: str | None, output: Path | None) -> None:
        """`output` is a file for what they print between requests, if that is not to be this process's."""
        settings = {"address": self.address, "devices": devices, "init": init, "owner": os.getpid()}
        self._command = [
            *python_command(serve_supervisor.__module__, "serve_supervisor"),
            json.dumps(settings),
        ]
        self._output = self.enter_context(output.open("ab")) if output else None
        self._spawn_supervisor()
        self.callback(self._stop_supervisor)

    def wait_until_ready(self, devices: Sequence[Device]) -> list[dict[str, Any]]:
        """The workers, once those of `devices` and of the Slurm jobs have started, or the jobs are late."""
        patience_ends = time.monotonic() + _PENDING_SECONDS
        while not self.stopping:
            workers: list[dict[str, Any]] = ask_status(self.address)["workers"]
            for worker in workers:
                if worker["problem"] and (devices or self.jobs.ids):
                    raise Refused(f"the worker of {worker['device']} cannot start: it {worker['problem']}")
            if self._supervisor and self._supervisor.poll() is not None:
                raise BrokerLost(f"the supervisor ended at start; its error is above or in {log_file()}")
            self._watch_jobs()
            missing = set(self.jobs.ids) - {job_of(worker["host"]) for worker in workers}
            if ended := sorted(missing - self.jobs.alive):
                raise BrokerLost(
                    f"Slurm job {ended[0]} ended without joining; see {self.jobs.output(ended[0])}"
                )
            started = len(workers) >= len(devices) and all(w["state"] != "starting" for w in workers)
            if started and (not missing or time.monotonic() > patience_ends):
                return workers
            time.sleep(_READY_TICK_SECONDS)
        raise KeyboardInterrupt

    def serve(self) -> None:
        while not self.stopping:
            if not self._thread.is_alive():
                raise BrokerLost("the broker has failed; its error is above")
            if self._supervisor and (status := self._supervisor.poll()) is not None:
                log.warning("the supervisor ended with status %s; starting another", status)
                self._spawn_supervisor()
            self._watch_jobs()
            time.sleep(_TICK_SECONDS)

    def _spawn_supervisor(self) -> None:
        # In a session of its own, so that the terminal's signals reach this process alone.
        self._supervisor = subprocess.Popen(
            self._command,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            env={"OPSCOPE_LOG": "info", **os.environ},
            start_new_session=True,
        )

    def _stop_supervisor(self) -> None:
        if self._supervisor:
            stop_process(self._supervisor)

    def _watch_jobs(self) -> None:
        """Slurm asks programs not to poll: only while a job has no workers, and ever less often."""
        if not self._awaits_jobs:
            self._squeue_pause = _FIRST_SQUEUE_PAUSE
        elif time.monotonic() >= self._squeue_at + self._squeue_pause:
            self.jobs.refresh()
            self._squeue_at = time.monotonic()
            self._squeue_pause = min(1.5 * self._squeue_pause, _LONGEST_SQUEUE_PAUSE)

    def _expects_jobs(self) -> bool:
        """Whether a Slurm job has yet to bring its workers. The broker's thread asks at each tick."""
        if absent := self.jobs.alive:
            workers = self._broker.status()["workers"]
            absent -= {job_of(worker["host"]) for worker in workers if worker["state"] != "leaving"}
        self._awaits_jobs = bool(absent)
        return self._awaits_jobs
