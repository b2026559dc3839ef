"""What each fast path on a small request's way saves. One that saves less than a tenth is not worth its code.

Every process runs on one core, and the figure is the CPU time of all of them, so that other work on the
machine hardly matters. Each contender is `Client.run` with one fast path turned off.
"""

import argparse
import contextlib
import os
import time
from functools import partial
from unittest import mock

import psutil
from dispatch import SMALL, compare, echo
from relay import relay

from opscope.client import Client, LocalCluster
from opscope.client.shipping import packing

CALLS = 40  # In one round. Short rounds let every contender meet the same noise.


def cpu_clock(pid):
    """The id that `clock_getcpuclockid` gives on Linux."""
    return ~pid << 3 | 2


def cpu_seconds_each(call, patch=None):
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    clocks = [cpu_clock(process.pid) for process in processes]
    with patch or contextlib.nullcontext():
        call()
        start = sum(map(time.clock_gettime, clocks))
        for _ in range(CALLS):
            call()
        return (sum(map(time.clock_gettime, clocks)) - start) / CALLS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    rounds = parser.parse_args().rounds
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with relay() as floor, LocalCluster("cpu:0,cpu:1") as cluster, Client(cluster.address) as client:
        run = partial(cpu_seconds_each, partial(client.run, echo, SMALL))
        contenders = {"bare relay": partial(cpu_seconds_each, partial(floor.call, SMALL)), "opscope run": run}
        compare("CPU time of one call of 16 floats", contenders, rounds)
        contenders = {
            "with all of them": run,
            "through the I/O thread": partial(cpu_seconds_each, lambda: client.submit(echo, SMALL).result()),
            "target pickled each time": partial(
                run, mock.patch.object(packing, "_fixed_key", lambda *_: None)
            ),
            "arguments pickled": partial(run, mock.patch.object(packing, "encode_plain", lambda _: None)),
        }
        compare("The same, without one fast path", contenders, rounds)


if __name__ == "__main__":
    main()
