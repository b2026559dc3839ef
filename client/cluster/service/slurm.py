"""Lets Slurm place workers: each of its jobs runs `opscope worker` on what it was granted."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import shlex
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from opscope.broker.transport.address import home, read_small, write_private
from opscope.client.cluster.service import access
from opscope.hooks.vendors.registry import no_device_visible
from opscope.worker.launch import python_command

_KEY = "slurm-workers"
_ANSWER_SECONDS = 60
_USERS_DEFAULTS = ("SQUEUE_", "SCANCEL_", "SLURM_CLUSTERS")

log = logging.getLogger("opscope.broker")


class SlurmError(OSError):
    """One of Slurm's commands is missing, or has failed."""


class SlurmJob(NamedTuple):
    id: str
    cluster: str
    """Empty for the local one. Another cluster may have a job of the same id."""


class SlurmJobs:
    """They are kept in a file too, so that they can be cancelled after the broker was killed."""

    def __init__(self) -> None:
        self._folder = home().absolute() / "slurm"
        self._jobs_file = self._folder / "jobs"
        self._connection_file = self._folder / "worker.json"
        self._jobs = self._load() if self._jobs_file.exists() else []
        self._alive = frozenset(self._jobs)

    @property
    def ids(self) -> list[str]:
        return [job.id for job in self._jobs]

    @property
    def alive(self) -> set[str]:
        """The ids of those that were pending or running at the last `refresh`."""
        return {job.id for job in self._alive}

    def submit(self, count: int, endpoint: str, flags: Sequence[str], sbatch_flags: Sequence[str]) -> None:
        """`flags` are for `opscope worker`. The jobs of an earlier broker make way."""
        self.cancel()
        access.admit(_KEY, "worker", endpoint, self._connection_file)
        command = [*python_command("opscope.client.__main__"), "worker", *flags]
        script = f"#!/bin/sh\nexec {shlex.join([*command, '--address', str(self._connection_file)])}\n"
        output = f"--output={str(self._folder).replace('%', '%%')}/%j.log"
        ours = ["--job-name=opscope-worker", output, "--open-mode=append"]
        # Only Slurm may say which devices a job sees, and sbatch hands its own environment on.
        hidden = no_device_visible()
        environment = {name: value for name, value in os.environ.items() if name not in hidden}
        for _ in range(count):
            answer = _run(["sbatch", *ours, *sbatch_flags, "--parsable"], environment, script)
            if not (jobs := _jobs_in(answer.splitlines())):
                raise SlurmError(f"sbatch gave no job id, but {answer.strip()!r}; check the words after --")
            self._jobs.append(jobs[-1])
            self._alive |= {jobs[-1]}
            self._save()

    def refresh(self) -> None:
        for cluster, ids in _by_cluster(self._alive).items():
            try:
                # Not by id: squeue fails on one that it has forgotten. `--all` shows hidden partitions.
                listed = _ask(
                    ["squeue", "--all", "--noheader", "--format=%F", f"--user={os.getuid()}"], cluster
                )
            except SlurmError as error:
                log.warning("%s", error)
                continue
            for id in sorted(set(ids) - {job.id for job in _jobs_in(listed.splitlines())}):
                log.warning("Slurm job %s has ended; its output is in %s", id, self.output(id))
                self._alive -= {SlurmJob(id, cluster)}

    def cancel(self) -> None:
        """The jobs of a cluster that does not answer are kept for the next try."""
        errors = []
        for cluster, ids in _by_cluster(self._jobs).items():
            try:
                _ask(["scancel", "--quiet", *ids], cluster)
                self._jobs = [job for job in self._jobs if job.cluster != cluster]
            except SlurmError as error:
                errors.append(error)
        self._alive = self._alive.intersection(self._jobs)
        if errors:
            self._save()
            raise SlurmError(
                f"{errors[0]}. Jobs {', '.join(self.ids)} may still run; try `opscope down` again"
            )
        self._jobs_file.unlink(missing_ok=True)
        if self._connection_file.exists():
            self._connection_file.unlink()
            with contextlib.suppress(ValueError):  # The user has revoked it.
                access.keyring().revoke(_KEY)

    def output(self, job: str) -> Path:
        return self._folder / f"{job}.log"

    def _save(self) -> None:
        write_private(self._jobs_file, " ".join(";".join(filter(None, job)) for job in self._jobs))

    def _load(self) -> list[SlurmJob]:
        with contextlib.suppress(ValueError):
            words = read_small(self._jobs_file).decode().split()
            if len(jobs := _jobs_in(words)) == len(words):
                return jobs
        raise ValueError(f"{self._jobs_file} is damaged; cancel its jobs with scancel, and remove it")


def job_of(host: str) -> str:
    """A node may hold several jobs, each with its own `cuda:0`, so a job's workers are on `node.job`."""
    return host.rpartition(".")[2]


def _jobs_in(words: Iterable[str]) -> list[SlurmJob]:
    """Those that are written as `sbatch --parsable` does: ID, or ID;CLUSTER."""
    matches = (re.fullmatch(r"([0-9]+)(?:;(\S+))?", word.strip()) for word in words)
    return [SlurmJob(*match.groups("")) for match in matches if match]


def _by_cluster(jobs: Iterable[SlurmJob]) -> dict[str, list[str]]:
    ids: dict[str, list[str]] = {}
    for job in jobs:
        ids.setdefault(job.cluster, []).append(job.id)
    return ids


def _ask(command: list[str], cluster: str) -> str:
    """Runs squeue or scancel, without the user's defaults, which could hide a job or name another cluster."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_USERS_DEFAULTS)}
    program, *words = command
    return _run([program, f"--clusters={cluster}", *words] if cluster else command, environment)


def _run(command: list[str], environment: dict[str, str], given: str = "") -> str:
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
