"""A real Slurm of one node with two pretend GPUs, run from a scratch folder in a namespace of its own."""

import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

from opscope.client import Client

pytestmark = pytest.mark.cluster

CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
KillWait=2
GresTypes=gpu
NodeName=localhost CPUs=2 Gres=gpu:2
PartitionName=shared Nodes=localhost Default=YES PriorityTier=1
PartitionName=hidden Nodes=localhost Hidden=YES
PartitionName=urgent Nodes=localhost PriorityTier=2
"""


@pytest.fixture(scope="module")
def slurm(new_host, folder, until):
    if not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch"))):
        pytest.skip("needs Debian's munge, slurmctld, slurmd and slurm-client")
    host = new_host(SLURM_CONF=str(folder / "slurm.conf"), CUDA_VISIBLE_DEVICES="7")
    host.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # Or names cannot be looked up.
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
    for name in ("gpu0", "gpu1"):
        (folder / name).symlink_to("/dev/null")
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    host.start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
    until((folder / "munge.socket").exists)
    host.start("slurmctld", "-D")
    host.start("slurmd", "-D")
    until(lambda: "idle\n" in host.run("sinfo", "--noheader", "--format=%T", check=False).stdout)
    return host


@pytest.fixture
def up(slurm, folder, until):
    """Starts a cluster, and gives a client. Afterwards `down` has to leave Slurm with no job."""
    clients = []

    def up(*words):
        slurm.run("opscope", "up", "--detach", *words)
        clients.append(Client(folder / "my home" / "cluster.json"))
        return clients[-1]

    yield up
    for client in clients:
        client.shutdown(cancel_futures=True)
    slurm.run("opscope", "down")
    until(lambda: not slurm.run("squeue", "--noheader").stdout)
    assert "No key" in slurm.run("opscope", "keys", "list").stdout


def test_each_job_owns_the_device_that_it_was_granted(up):
    client = up("--slurm", "2", "--", "--gres=gpu:1")
    assert sorted(worker.device for worker in client.workers()) == ["cuda:0", "cuda:1"]
    for card in "01":
        assert client.options(device=f"cuda:{card}").run("os.getenv", "CUDA_VISIBLE_DEVICES") == card


def test_the_work_of_a_pre_empted_job_is_run_again(up, slurm, tmp_path, until):
    def stuck_the_first_time(marker):
        if not marker.exists():
            marker.touch()
            time.sleep(600)
        return os.environ["SLURM_JOB_ID"]

    # The second job is pending until the first has gone, so for a while there is no worker at all.
    client = up("--slurm", "2", "--devices", "cpu:0", "--", "--cpus-per-task=2")
    [first] = client.workers()
    future = client.options(retries=1).submit(stuck_the_first_time, tmp_path / "started")
    until((tmp_path / "started").exists)
    slurm.run("sbatch", "--partition=urgent", "--output=/dev/null", "--wrap=sleep 3")
    assert first.host != f"localhost.{future.result(120)}" == future.info.host


def test_down_cancels_the_jobs_of_a_broker_that_was_killed(up, slurm):
    client = up("--slurm", "1")
    assert [worker.device for worker in client.workers()] == ["cpu:0"]
    os.kill(json.loads(slurm.run("opscope", "status", "--json").stdout)["pid"], signal.SIGKILL)
    assert "opscope-worker" in slurm.run("squeue", "--format=%j").stdout


def test_the_users_defaults_neither_hide_a_job_nor_spare_it(slurm, up, until, monkeypatch):
    defaults = {"SQUEUE_PARTITION": "urgent", "SQUEUE_STATES": "CD", "SCANCEL_PARTITION": "urgent"}
    with monkeypatch.context() as patch:
        patch.setattr(slurm, "environment", slurm.environment | defaults)
        assert up("--slurm", "1", "--", "--partition=hidden", "--begin=now+5").run(abs, -1) == 1
        slurm.run("opscope", "down")
    until(lambda: not slurm.run("squeue", "--all", "--noheader").stdout)


def test_what_slurm_refuses_or_a_job_fails_at_is_explained(up, slurm):
    refused = slurm.run("opscope", "up", "--slurm", "1", "--", "--partition=none", check=False)
    assert refused.returncode == 2 and "partition" in refused.stderr
    failed = slurm.run("opscope", "up", "--slurm", "1", "--devices", "cuda", check=False)
    assert failed.returncode == 3 and "ended without joining" in failed.stderr
    assert "offers no cuda" in Path(failed.stderr.rpartition("see ")[2].strip()).read_text()


def test_the_tasks_of_srun_give_one_report(slurm, programs, tmp_path):
    """No launcher serves a store here, so the ranks meet in the program's own."""
    meeting = "--export=ALL,MASTER_ADDR=127.0.0.1,MASTER_PORT=29500,GLOO_SOCKET_IFNAME=lo"
    audit = [sys.executable, "-m", "opscope.client", "audit", programs / "ranked_steps.py"]
    report = tmp_path / "report.json"
    done = slurm.run("srun", "-n2", meeting, *audit, "--json", report, "--", "coarse_all_reduce", check=False)
    assert done.returncode == 1, done.stderr
    assert [(f["op"], f["ranks"]) for f in json.loads(report.read_text())["findings"]] == [
        ("all_reduce", [0, 1])
    ]
    assert [*tmp_path.iterdir()] == [report]
