import gc
import weakref

import numpy as np
import psutil
import pytest

from opscope.client import (
    Client,
    DeadlineExceeded,
    LocalCluster,
    NoSuchDevice,
    Refused,
    RemoteError,
    WorkerCrashed,
)
from opscope.client.cli.main import main


@pytest.fixture
def job(programs):
    return lambda name: f"{programs / 'gang_jobs.py'}:{name}"


@pytest.fixture(scope="module")
def own_cluster():
    with LocalCluster("cpu:0,cpu:1") as cluster:
        yield cluster


@pytest.fixture
def pair(own_cluster, job, tmp_path_factory):
    """For tests that kill workers. Afterwards both devices must serve a gang again."""
    with Client(own_cluster.address) as client:
        yield (pair := client.options(nproc=2))
        assert pair.run(job("wait_for_all"), str(tmp_path_factory.mktemp("after"))) == [0, 1]


def pids_in(folder):
    return [int(path.suffix[1:]) for path in folder.iterdir()]


def test_ranks_get_the_variables_of_torchrun_and_later_requests_do_not(client, job):
    names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
    first, second = client.options(nproc=2).run(job("place"), *names)
    assert list(first.values()) == ["0", "0", "2", "2", "127.0.0.1", second["MASTER_PORT"]]
    assert list(second.values())[:2] == ["1", "1"]
    assert client.run(job("place"), *names) == dict.fromkeys(names)


def test_a_gang_that_has_ended_keeps_neither_its_arguments_nor_its_results(client, until):
    argument = np.ones(100_000)
    gc.disable()
    try:
        future = client.options(nproc=2).submit("numpy.negative", argument)
        assert [result.sum() for result in future.result()] == [-100_000] * 2
        given, taken = weakref.ref(argument), weakref.ref(future.result()[1])
        del argument
        until(lambda: given() is None, 5)
        del future
        until(lambda: taken() is None, 5)
    finally:
        gc.enable()


def test_gangs_and_single_requests_of_two_clients_all_run(client, shared_cluster, job, tmp_path_factory):
    with Client(shared_cluster.address) as other:
        gangs, singles = [], []
        for each in (client, other) * 3:
            folder = str(tmp_path_factory.mktemp("gang"))
            gangs.append(each.options(nproc=2).submit(job("wait_for_all"), folder))
            singles.append(each.submit("math.hypot", 3, 4))
        assert [future.result() for future in gangs + singles] == [[0, 1]] * 6 + [5] * 6


@pytest.mark.parametrize("options", [{"nproc": 3}, {"nproc": 2, "device": "cpu:1"}])
def test_more_devices_than_the_pool_has_are_refused_while_it_is_busy(client, gates, options):
    gates(client.options(device="cpu:1")).reached()
    with pytest.raises(NoSuchDevice, match=f"^math.hypot needs {options['nproc']} devices of one kind"):
        client.options(**options).run("math.hypot", 3, 4)


def test_a_gang_that_is_cancelled_while_it_gathers_gives_back_the_device_that_it_held(
    client, shared_cluster, gates, capsys
):
    gates(client).reached()
    gang, single = client.options(nproc=2).submit("math.hypot", 3, 4), client.submit("math.hypot", 3, 4)
    client.workers()  # The broker has both requests by then.
    assert main(["status", "--address", str(shared_cluster.address)]) == 0
    assert "2 of any" in capsys.readouterr().out
    assert gang.cancel()
    assert single.result() == 5


@pytest.mark.parametrize(
    ("culprit", "how", "kind"),
    [(0, "raise", RemoteError), (1, "raise", RemoteError), (1, "die", WorkerCrashed)],
)
def test_a_rank_that_fails_is_named_and_the_others_are_stopped(
    pair, job, tmp_path, until, culprit, how, kind
):
    with pytest.raises(kind, match=f"^rank {culprit} failed first") as caught:
        pair.run(job("fail"), str(tmp_path), culprit, how)
    assert caught.value.rank == culprit
    other = int(next(tmp_path.glob(f"{1 - culprit}.*")).suffix[1:])
    until(lambda: not psutil.pid_exists(other))


def test_a_rank_that_has_only_lost_its_peer_is_not_blamed(pair, job, tmp_path):
    with pytest.raises(RemoteError, match=r"^rank 1 failed first: ValueError: planned"):
        pair.run(job("fail_after_the_victim"), str(tmp_path))


def test_the_rank_that_runs_past_the_timeout_is_named(pair, job):
    with pytest.raises(DeadlineExceeded, match=r"^rank 1 failed first: .* and was stopped$"):
        pair.options(timeout=1).run(job("hang_alone"), 1)


def test_cancelling_a_running_gang_stops_every_rank(pair, job, tmp_path, until):
    future = pair.submit(job("fail"), str(tmp_path), 0, "hang")
    until(lambda: len(pids_in(tmp_path)) == 2)
    assert future.cancel()
    until(lambda: not any(map(psutil.pid_exists, pids_in(tmp_path))))


def test_a_retry_runs_the_whole_gang_again(pair, job, tmp_path):
    assert pair.options(retries=1).run(job("die_at_first"), str(tmp_path / "died")) == [0, 1]


def test_a_cluster_of_threads_refuses_a_gang():
    with LocalCluster("cpu:0,cpu:1", "inproc") as cluster, Client(cluster.address) as client:
        with pytest.raises(Refused, match="offers no nproc"):
            client.options(nproc=2).run("math.hypot", 3, 4)
        assert client.run("math.hypot", 3, 4) == 5
