"""The cost of capture, as a multiple of the plain training step on one thread, beside msprobe and DebugMode.

Each contender takes turns with the plain step, and a figure is the median of their ratios. The peers run
under the Python given as --peers, which needs mindstudio-probe, torch and transformers. BENCH_DEVICE=cuda
puts the models on a GPU.
"""

import argparse
import contextlib
import gc
import io
import os
import shutil
import statistics
import subprocess
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import psutil
import torch
from capture_models import DEVICE, MODELS, step

from opscope.client import Client, LocalCluster
from opscope.client.cli.main import main as opscope
from opscope.hooks import Trace, capture

SECONDS_EACH = 8 if DEVICE == "cpu" else 1  # A GPU gets through many more rounds.
IDLE_ROUNDS = 25  # Two equal steps often differ by more than an idle capture costs.
RECORDS = (2_000, 20_000)


def seconds(task):
    start = time.perf_counter()
    task()
    return time.perf_counter() - start


def ratio(timed, plain, rounds=7):
    """Both return their own seconds."""
    timed(), plain()
    ratios, deadline = [], time.monotonic() + SECONDS_EACH
    while len(ratios) < rounds or time.monotonic() < deadline:
        if len(ratios) % 2:  # Neither always runs in the other's wake.
            floor = plain()
            ratios.append(timed() / floor)
        else:
            ratios.append(timed() / plain())
    return statistics.median(ratios)


def with_summaries(model):
    with capture():
        step(model)


def while_idle(model, paused):
    with capture(steps=None if paused else [10**6]) as trace:
        if paused:
            trace.pause()
        step(model)  # Starting a capture empties Python's method caches. That is no cost of staying idle.
        return seconds(partial(step, model))


def size_of(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())


def through_broker(model):
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalCluster(f"{DEVICE}:0") as cluster,
        Client(cluster.address) as client,
    ):
        path = Path(folder, "run.opscope")

        def timed():
            path.unlink(missing_ok=True)
            return seconds(partial(client.capture, step, (model,), tensors=True, path=path))

        return ratio(timed, partial(seconds, partial(client.run, step, model))), size_of(folder)


def of_peer(python, peer, model):
    with tempfile.TemporaryDirectory() as folder:
        command = [python, Path(__file__).with_name("capture_peers.py"), peer, model, folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:

            def timed():
                for earlier in Path(folder).glob("dump/step*"):
                    shutil.rmtree(earlier)
                print(file=child.stdin, flush=True)
                return float(child.stdout.readline())

            return ratio(timed, partial(seconds, partial(step, model))), size_of(folder)


def overhead(model, peers):
    plain = partial(seconds, partial(step, model))
    plain()
    print(f"{model} (plain step {min(plain(), plain()) * 1000:,.1f} ms)")
    summaries = ratio(partial(seconds, partial(with_summaries, model)), plain)
    print(f"  summaries             {summaries:6.2f}x")
    if peers:
        print(f"    msprobe statistics  {of_peer(peers, 'statistics', model)[0]:6.2f}x")
        print(f"    DebugMode           {of_peer(peers, 'DebugMode', model)[0]:6.2f}x")
    for label, paused in (("step filtered out", False), ("paused", True)):
        idle = ratio(partial(while_idle, model, paused), plain, IDLE_ROUNDS)
        print(f"  {label:21} {idle:6.3f}x")
    ours, our_bytes = through_broker(model)
    print(f"  tensors, via broker   {ours:6.2f}x   {our_bytes / 1e6:,.1f} MB")
    if peers:
        theirs, their_bytes = of_peer(peers, "tensor", model)
        print(f"    msprobe tensors     {theirs:6.2f}x   {their_bytes / 1e6:,.1f} MB")
        print(f"    time added, ours over msprobe's: {(ours - 1) / (theirs - 1):.2f}")


def chain(ops, **options):
    with capture(**options):
        x = torch.ones(64, requires_grad=True)
        for _ in range(ops // 2):
            x = (x * 1.001).sin()
        x.sum().backward()


def show(path):
    with contextlib.redirect_stdout(io.StringIO()):
        opscope(["show", str(path)])


def cost(task):
    """The least CPU seconds of three runs, and the peak bytes of Python's and NumPy's memory."""
    times = []
    for _ in range(3):
        gc.collect()
        start = time.process_time()
        task()
        times.append(time.process_time() - start)
    tracemalloc.start()
    task()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(times), peak


def growth(folder):
    print(f"From {RECORDS[0]:,} to {RECORDS[1]:,} records (linear: 10x)")
    tasks = {
        "capture": chain,
        "capture to a file": lambda ops: chain(ops, path=folder / f"{ops}"),
        "show": lambda ops: show(folder / f"{ops}"),
    }
    for name, task in tasks.items():
        (short, small), (long, large) = (cost(partial(task, ops)) for ops in (n // 2 for n in RECORDS))
        print(
            f"  {name:18} time {long / short:5.1f}x   memory {large / small:5.1f}x ({large / 2**20:.0f} MiB)"
        )


def one_record(path):
    with capture(tensors=True, path=path):
        x = torch.zeros(1 << 20)
        for _ in range(512):
            x = x + 1
    before = psutil.Process().io_counters().read_chars
    took = seconds(lambda: Trace.load(path)["add.300.forward"].outputs[0].value)
    read = psutil.Process().io_counters().read_chars - before
    size = path.stat().st_size / 1e9
    print(f"One 4.2 MB value of a {size:.1f} GB trace: {took * 1000:.1f} ms, {read / 1e6:.1f} MB read")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", metavar="PYTHON", help="the Python of the peers' environment")
    parser.add_argument("--models", nargs="*", choices=MODELS, default=MODELS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # For the worker, which puts back what a request sets.
    for model in arguments.models:
        overhead(model, arguments.peers)
    if DEVICE == "cpu":
        with tempfile.TemporaryDirectory() as folder:
            growth(Path(folder))
            one_record(Path(folder, "large.opscope"))


if __name__ == "__main__":
    main()
