"""Lets Slurm place workers: each of its jobs runs `opscope worker` on what it was granted."""

from __future__ import annotations

import contextlib
import logging
import os
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from opscope.broker.transport.address import home
from opscope.client.cluster.service import access
from opscope.hooks.vendors.registry import no_device_visible
from opscope.worker.launch import python_command

_KEY = "slurm-workers"
_ANSWER_SECONDS = 60

log = logging.getLogger("opscope.broker")


class SlurmError(OSError):
    """One of Slurm's commands is missing, or has failed."""


class SlurmJobs:
    """The ids are kept in a file too, so that the jobs can be cancelled after the broker was killed."""

    def __init__(self) -> None:
        self._folder = home().absolute() / "slurm"
        self._ids_file = self._folder / "jobs"
        self._connection_file = self._folder / "worker.json"
        self.ids = self._ids_file.read_text(encoding="utf-8").split() if self._ids_file.exists() else []
        self.alive = frozenset(self.ids)
        """Those that were pending or running at the last `refresh`."""

    def submit(self, count: int, endpoint: str, flags: Sequence[str], sbatch_flags: Sequence[str]) -> None:
        """`flags` are for `opscope worker`. The jobs of an earlier broker make way."""
        self.cancel()
        access.admit(_KEY, "worker", endpoint, self._connection_file)
        command = [*python_command("opscope.client.__main__"), "worker", *flags]
        script = f"#!/bin/sh\nexec {shlex.join([*command, '--address', str(self._connection_file)])}\n"
        output = f"--output={str(self._folder).replace('%', '%%')}/%j.log"
        ours = ["--job-name=opscope-worker", output, "--open-mode=append"]
        for _ in range(count):
            answer = _run(["sbatch", *ours, *sbatch_flags, "--parsable"], script)
            if not (job := answer.strip().rpartition("\n")[2].partition(";")[0]).isdecimal():
                raise SlurmError(f"sbatch gave no job id, but {answer.strip()!r}; check the words after --")
            self.ids.append(job)
            self._ids_file.write_text(" ".join(self.ids), encoding="utf-8")
            self.alive |= {job}

    def refresh(self) -> None:
        try:
            # Not by id: squeue fails on one that it has forgotten.
            listed = _run(["squeue", "--noheader", "--format=%F", f"--user={os.getuid()}"])
        except SlurmError as error:
            log.warning("%s", error)
            return
        for job in sorted(self.alive.difference(listed.split())):
            log.warning("Slurm job %s has ended; its output is in %s", job, self.output(job))
        self.alive = self.alive.intersection(listed.split())

    def cancel(self) -> None:
        if self.ids:
            _run(["scancel", "--quiet", *self.ids])
        self.ids, self.alive = [], frozenset()
        self._ids_file.unlink(missing_ok=True)
        if self._connection_file.exists():
            self._connection_file.unlink()
            with contextlib.suppress(ValueError):  # The user has revoked it.
                access.keyring().revoke(_KEY)

    def output(self, job: str) -> Path:
        return self._folder / f"{job}.log"


def job_of(host: str) -> str:
    """A node may hold several jobs, each with its own `cuda:0`, so a job's workers are on `node.job`."""
    return host.rpartition(".")[2]


def _run(command: list[str], given: str = "") -> str:
    # Only Slurm may say which devices a job sees, and sbatch hands its own environment on.
    hidden = no_device_visible()
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    try:
        done = subprocess.run(
            command, input=given, env=environment, capture_output=True, text=True, timeout=_ANSWER_SECONDS
        )
    except FileNotFoundError:
        raise SlurmError(
            f"{command[0]} is not on PATH; run this on a host that can submit Slurm jobs"
        ) from None
    except subprocess.TimeoutExpired:
        raise SlurmError(
            f"{command[0]} did not answer in {_ANSWER_SECONDS} s; is slurmctld running?"
        ) from None
    if done.returncode:
        raise SlurmError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout
