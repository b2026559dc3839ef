"""The broker's CPU time per request, as workers and waiting requests multiply.

The broker is a real process. This one plays a client, a supervisor and every worker, over real sockets, and
keeps the queue at one length by submitting a request for each answer.
"""

import contextlib
import itertools
import math
import multiprocessing
import os
import resource
import shutil
import statistics

import psutil

from opscope.broker import protocol
from opscope.broker.server import Broker
from opscope.broker.transport.address import ipc_endpoint
from opscope.broker.transport.connection import Connection, ask_status

REQUESTS = 10_000
ROUNDS = 3
SHAPES = [(2, 100), (256, 100), (2, 100_000), (256, 100_000)]


def serve(endpoint, bound):
    broker = Broker([endpoint])
    bound.set()
    broker.serve()


def seconds_per_request(workers, queued):
    context = multiprocessing.get_context("spawn")
    endpoint, bound = ipc_endpoint(), context.Event()
    process = context.Process(target=serve, args=(endpoint, bound), daemon=True)
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, os.path.dirname(endpoint.removeprefix("ipc://")))
        process.start()
        stack.callback(process.kill)
        bound.wait()

        def join(role, **details):
            return stack.enter_context(contextlib.closing(Connection(endpoint, role, details)))

        names = [f"cpu:{number}" for number in range(workers)]
        join("supervisor", id="bench", host="bench", devices=names, killable=True)
        pool = [join("worker", supervisor="bench", device=name, spawn=1, pid=1) for name in names]
        client, ids = join("client", name="bench"), itertools.count()

        def submit():
            client.send((protocol.SUBMIT, next(ids), "echo", "", math.inf, False, 0, bytes(200)))

        for _ in range(workers + queued):
            submit()
        client.send((protocol.STATUS, 0))
        client.expect(protocol.STATUS, 60)
        broker = psutil.Process(process.pid)
        start = sum(broker.cpu_times()[:2])
        # One at a time, so that no shape gains by waking the broker less often.
        for worker in itertools.islice(itertools.cycle(pool), REQUESTS):
            worker.send((protocol.RESULT, worker.expect(protocol.RUN)[1], False, bytes(100)))
            client.expect(protocol.DONE)
            submit()
        used = sum(broker.cpu_times()[:2]) - start
        assert ask_status(endpoint)["queued"] >= queued - 1
    return used / REQUESTS


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    table = [[seconds_per_request(*shape) for shape in SHAPES] for _ in range(ROUNDS)]
    print("The broker's CPU time per request")
    for column, (workers, queued) in enumerate(SHAPES):
        ratio = statistics.median(row[column] / row[0] for row in table)
        micros = statistics.median(row[column] for row in table) * 1e6
        print(f"  {workers:3} workers, {queued:7,} queued {ratio:6.2f}x {micros:6.0f} us")


if __name__ == "__main__":
    main()
