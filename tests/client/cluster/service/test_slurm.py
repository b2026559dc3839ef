"""Slurm's commands as stand-ins, since several clusters need its database. tests/cluster has a real Slurm."""

import pytest

from opscope.client.cluster.service.slurm import SlurmError, SlurmJobs

# A job is a file, queue/CLUSTER/ID. All are in a hidden partition.
COMMON = """#!/bin/sh
cluster=${SLURM_CLUSTERS:-local}
for word; do case $word in --clusters=*) cluster=${word#*=};; --all) all=1;; esac; done
cd "$(dirname "$0")/../queue/$cluster" || exit 1
"""
COMMANDS = {
    "sbatch": 'touch 7; if [ $cluster = local ]; then echo 7; else echo "7;$cluster"; fi',
    "squeue": 'echo "CLUSTER: $cluster"; if [ "$all" ] && [ -z "$SQUEUE_PARTITION" ]; then ls; fi',
    "scancel": 'for word; do case $word in [0-9]*) [ "$SCANCEL_STATE" ] || rm -f $word;; esac; done',
}


@pytest.fixture
def queue(tmp_path, monkeypatch):
    for folder in ("bin", "queue/local", "queue/far"):
        (tmp_path / folder).mkdir(parents=True)
    for name, text in COMMANDS.items():
        (tmp_path / "bin" / name).write_text(COMMON + text)
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    monkeypatch.setenv("OPSCOPE_HOME", str(tmp_path / "home"))
    return tmp_path / "queue"


def submitted(*sbatch_flags):
    jobs = SlurmJobs()
    jobs.submit(1, "tcp://127.0.0.1:1", [], sbatch_flags)
    return jobs


@pytest.mark.parametrize(("ours", "other"), [("far", "local"), ("local", "far")])
def test_a_job_is_watched_and_cancelled_on_its_own_cluster_whatever_the_users_defaults(
    queue, monkeypatch, ours, other
):
    jobs = submitted(f"--clusters={ours}")
    for name, value in {"SLURM_CLUSTERS": other, "SQUEUE_PARTITION": "x", "SCANCEL_STATE": "PD"}.items():
        monkeypatch.setenv(name, value)
    jobs.refresh()
    assert jobs.alive == {"7"}
    (queue / other / "7").touch()
    SlurmJobs().cancel()
    assert list(queue.glob("*/7")) == [queue / other / "7"]
    jobs.refresh()
    assert not jobs.alive


def test_the_jobs_of_a_cluster_that_does_not_answer_are_not_forgotten(queue):
    jobs = submitted("--clusters=far")
    (queue / "far").rename(queue / "down")
    jobs.refresh()
    assert jobs.alive == {"7"}
    with pytest.raises(SlurmError, match="may still run"):
        jobs.cancel()
    (queue / "down").rename(queue / "far")
    SlurmJobs().cancel()
    assert not list(queue.glob("*/7"))


def test_no_word_of_a_damaged_list_of_jobs_reaches_scancel(queue):
    submitted()
    (queue.parent / "home/slurm/jobs").write_text("7 --me")
    with pytest.raises(ValueError, match="jobs is damaged"):
        SlurmJobs()
