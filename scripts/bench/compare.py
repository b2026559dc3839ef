"""How the time and memory of `compare` and the report grow at ten times the records. Linear growth gives 10.

B has extra ops throughout and a fault halfway. In the flat model every call is in the root module, so
alignment has nothing but the order and the values to go by. Last comes the command, on files.
"""

import gc
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import torch
from torch import nn

from opscope.client import compare
from opscope.hooks import capture, wrap_primitive

SIZES = (2_000, 20_000)
RECORDS_PER_LAYER = 6
ROUNDS = 1
ON_DISK = 200_000
MEASURED = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:])
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss)
"""


class Layer(nn.Module):
    def __init__(self, extra, scale):
        super().__init__()
        self.extra, self.weight = extra, nn.Parameter(torch.randn(16) / 1000)
        self.kernel = wrap_primitive(lambda x: x.tanh() * scale, "kernel")

    def forward(self, x):
        return (x + 0 if self.extra else x) + self.kernel(x) * self.weight


def trace_of(records, flat, changed, path=None, passes=1):
    torch.manual_seed(0)
    depth = records // passes // RECORDS_PER_LAYER
    layers = [
        Layer(changed and n % 10 == 0, 1.05 if changed and n == depth // 2 else 1) for n in range(depth)
    ]
    with capture(path=path) as trace:
        for _ in range(passes):
            x = torch.randn(4, 16, requires_grad=True)
            for layer in [layer.forward for layer in layers] if flat else [nn.Sequential(*layers)]:
                x = layer(x)
            x.sum().backward()
    return trace


def tasks(records, flat, folder):
    a, b = trace_of(records, flat, changed=False), trace_of(records, flat, changed=True)
    report = compare(a, b)
    assert [finding.op for finding in report.findings] == ["kernel"], report
    return {
        "compare": lambda: compare(a, b),
        "HTML": lambda: report.save_html(folder / "report.html"),
        "JSON": lambda: report.save_json(folder / "report.json"),
    }


def seconds(task):
    gc.collect()
    start = time.process_time()
    task()
    return time.process_time() - start


def peak_bytes(task):
    tracemalloc.start()
    task()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def command_on_files(folder):
    """Its CPU seconds and its peak resident bytes. A child of this process would start with its peak."""
    paths = [folder / name for name in "ab"]
    for changed, path in enumerate(paths):
        trace_of(ON_DISK, False, changed, path, passes=20)
    command = [sys.executable, "-m", "opscope.client", "compare", *paths, "--json", folder / "report.json"]
    done = subprocess.run([sys.executable, "-c", MEASURED, *command], capture_output=True, text=True)
    assert "1 finding" in done.stdout, done
    seconds, kibibytes = map(float, done.stdout.split()[-2:])
    return seconds, kibibytes * 1024


def main():
    torch.set_num_threads(1)
    print(f"From {SIZES[0]:,} to {SIZES[1]:,} records (linear: 10x)")
    for flat in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            small, large = (tasks(size, flat, Path(folder)) for size in SIZES)
            for name in small:
                times = [(seconds(small[name]), seconds(large[name])) for _ in range(ROUNDS)]
                growth = statistics.median(long / short for short, long in times)
                memory = [peak_bytes(each[name]) for each in (small, large)]
                print(
                    f"  {'flat' if flat else 'nested':6} {name:7}"
                    f" time {growth:5.1f}x ({min(long for _, long in times):5.2f} s)"
                    f"   memory {memory[1] / memory[0]:5.1f}x ({memory[1] / 2**20:4.0f} MiB)"
                )
    with tempfile.TemporaryDirectory() as folder:
        taken, peak = command_on_files(Path(folder))
    print(f"opscope compare --json at {ON_DISK:,} records: {taken:.0f} s, {peak / 2**20:.0f} MiB resident")


if __name__ == "__main__":
    main()
