"""The cost of reaching a worker, beside a bare pyzmq relay, Dask and ProcessPoolExecutor.

Every contender has two workers on this host. They take turns in each round, and a figure is the median, over
the rounds, of a contender's time divided by the floor's in the same round.
"""

import argparse
import contextlib
import importlib.util
import multiprocessing
import statistics
import subprocess
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import psutil
from relay import WORKERS, relay

from opscope.client import Client, LocalCluster

SMALL = np.arange(16, dtype=np.float32)
LARGE_BYTES = 64 << 20
FIRST_CALL = """
import time
start = time.perf_counter()
from opscope.client import Client, LocalCluster
with LocalCluster() as cluster, Client(cluster.address) as client:
    client.run("numpy.add", 1, 2)
    print(time.perf_counter() - start)
"""


def echo(value):
    return value


def seconds_each(call, count):
    """The median of `count` calls."""
    times = []
    for _ in range(count):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def burst_seconds(burst, count):
    start = time.perf_counter()
    burst(count)
    return (time.perf_counter() - start) / count


def submit_all(submit, count):
    for future in [submit(echo, SMALL) for _ in range(count)]:
        future.result()


def compare(title, contenders, rounds):
    """`contenders` maps names to functions that give seconds. The first is the floor."""
    for contender in contenders.values():
        contender()
    table = [[contender() for contender in contenders.values()] for _ in range(rounds)]
    print(title)
    for column, name in enumerate(contenders):
        ratios = [row[column] / row[0] for row in table]
        micros = statistics.median(row[column] for row in table) * 1e6
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"  {name:<24}{statistics.median(ratios):7.2f}x  {micros:12,.0f} us   ({spread})", flush=True)


def start_peers(stack):
    """Each peer's `submit`."""
    pool = stack.enter_context(ProcessPoolExecutor(2, multiprocessing.get_context("spawn")))
    peers = {"ProcessPoolExecutor": pool.submit}
    if importlib.util.find_spec("distributed") is None:
        print("Dask is left out: install opscope[bench] to include it")
        return peers
    import distributed

    warnings.filterwarnings("ignore", "Sending large graph")
    cluster = distributed.LocalCluster(
        host="127.0.0.1", n_workers=2, threads_per_worker=1, dashboard_address=None, silence_logs=50
    )
    dask = stack.enter_context(distributed.Client(stack.enter_context(cluster)))
    return {**peers, "Dask": partial(dask.submit, pure=False)}


def one_host(rounds, with_peers):
    large = np.random.default_rng(0).random(LARGE_BYTES // 8)
    with contextlib.ExitStack() as stack:
        floor = stack.enter_context(relay())
        client = stack.enter_context(Client(stack.enter_context(LocalCluster("cpu:0,cpu:1")).address))
        peers = start_peers(stack) if with_peers else {}
        assert np.array_equal(client.run(echo, large), large)

        def call(submit, value):
            return lambda: submit(echo, value).result()

        calls = {
            "bare relay": partial(seconds_each, partial(floor.call, SMALL), 500),
            "opscope run": partial(seconds_each, partial(client.run, echo, SMALL), 500),
            "opscope submit": partial(seconds_each, call(client.submit, SMALL), 500),
            **{name: partial(seconds_each, call(submit, SMALL), 30) for name, submit in peers.items()},
        }
        compare("One call, 16 floats", calls, rounds)

        bursts = {
            # The floor has our shape: nothing waits at a busy worker. Without that rule, ZeroMQ batches.
            "bare relay": partial(burst_seconds, partial(floor.burst, SMALL, WORKERS), 2000),
            "bare relay, all at once": partial(burst_seconds, partial(floor.burst, SMALL, 2000), 2000),
            "opscope": partial(burst_seconds, partial(submit_all, client.submit), 2000),
            **{
                name: partial(burst_seconds, partial(submit_all, submit), 200)
                for name, submit in peers.items()
            },
        }
        compare("A burst of small calls, per call", bursts, rounds)

        trips = {
            "one memory copy": partial(seconds_each, partial(np.copyto, np.empty_like(large), large), 7),
            "opscope": partial(seconds_each, partial(client.run, echo, large), 7),
            **{name: partial(seconds_each, call(submit, large), 1) for name, submit in peers.items()},
        }
        compare("64 MiB there and back", trips, rounds)


def over_tcp(rounds):
    large = np.random.default_rng(0).random(LARGE_BYTES // 8)
    with (
        relay(curve=True) as floor,
        LocalCluster("cpu:0,cpu:1", "tcp") as cluster,
        Client(cluster.address) as client,
    ):
        assert np.array_equal(client.run(echo, large), large)
        trips = {
            "bare CURVE relay": partial(seconds_each, partial(floor.call, large), 1),
            "opscope": partial(seconds_each, partial(client.run, echo, large), 1),
        }
        compare("64 MiB there and back over TCP with keys", trips, rounds)


def idle(seconds=10):
    before = set(psutil.Process().children(recursive=True))
    with LocalCluster("cpu:0,cpu:1") as cluster, Client(cluster.address) as client:
        client.run(echo, SMALL)
        processes = [psutil.Process(), *(set(psutil.Process().children(recursive=True)) - before)]
        start = sum(sum(process.cpu_times()[:2]) for process in processes)
        time.sleep(seconds)
        used = sum(sum(process.cpu_times()[:2]) for process in processes) - start
    print(f"An idle cluster and its client\n  {used / seconds:.2%}")


def first_call(rounds):
    times = [float(subprocess.check_output([sys.executable, "-c", FIRST_CALL])) for _ in range(rounds)]
    print(f"An embedded cluster's first answer, with imports\n  {statistics.median(times):.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--no-peers", action="store_true", help="leave Dask and ProcessPoolExecutor out")
    arguments = parser.parse_args()
    idle()
    first_call(arguments.rounds)
    one_host(arguments.rounds, not arguments.no_peers)
    over_tcp(arguments.rounds)


if __name__ == "__main__":
    main()
