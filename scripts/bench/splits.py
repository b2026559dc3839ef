"""How much of their allowances correct split runs use, and how a comparison of split runs grows.

A share of 1 would be a finding. Linear growth gives 10 for the tokens, and at most 4 for the ranks.
"""

import runpy
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from opscope.client import compare
from opscope.client.comparison.splits import backward
from opscope.client.comparison.splits.forward import Forward
from opscope.hooks import capture

PROGRAMS = Path(__file__).parents[2] / "tests" / "programs"
generation, training = (
    SimpleNamespace(**runpy.run_path(str(PROGRAMS / f"{name}_runs.py"))) for name in ("generation", "split")
)
LOW = torch.bfloat16


def trace_of(function, *args, **kwargs):
    with capture(tensors=True) as trace:
        function(*args, **kwargs)
    return trace


def show_use(name, a, b):
    used = {"tensor": [0], "worst row": [0], "gradient": [0]}
    conclude, gradients = Forward.conclude, backward.gradients

    def note_checks(forward):
        for check in forward.checks:
            if check.fit:
                used["tensor"].append(check.error / check.allowed)
                used["worst row"].append(check.fit.peak / check.allowed_peak)
        conclude(forward)

    def note_gradients(*args):
        found = gradients(*args)
        used["gradient"] += [gap.error / gap.gain / args[-1] for each in found for gap in each.gaps]
        return found

    with (
        mock.patch.object(Forward, "conclude", note_checks),
        mock.patch.object(backward, "gradients", note_gradients),
    ):
        report = compare(a, b)
    shares = "".join(f"   {what} {max(each):.2f}" for what, each in used.items())
    print(f"  {name:58}{shares}   findings {len(report.findings)}", flush=True)


def show_allowances():
    print("Largest share of an allowance that is used")
    deep = generation.llama(24, LOW, attention="eager")
    uncached, cached = (trace_of(generation.generate, deep, each, 30, forced=True) for each in (False, True))
    show_use("24 layers, bfloat16, cache against none, 30 steps", uncached, cached)
    for spread in (0.02, 0.1, 0.3):
        models = generation.llama(6, spread=spread), generation.llama(6, LOW, spread)
        alone = trace_of(generation.alone, models[0])
        for model in models:
            show_use(
                f"padded in {model.dtype} against float32, weights {spread}",
                alone,
                trace_of(generation.padded, model),
            )
    for dtypes in ((torch.float32,) * 2, (LOW, LOW), (torch.float32, LOW)):
        plain = trace_of(training.train, dtype=dtypes[0])
        split = trace_of(training.train, share=lambda batch: batch.chunk(8), dtype=dtypes[1])
        show_use("accumulation in {1} against {0}".format(*dtypes), plain, split)


def cost(a, b):
    start = time.process_time()
    assert not compare(a, b).findings
    seconds = time.process_time() - start
    tracemalloc.start()
    compare(a, b)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


def show_growth(name, small, large):
    (short, little), (long, much) = cost(*small), cost(*large)
    memory = f"memory {much / little:4.1f}x ({much / 2**20:.0f} MiB)"
    print(f"  {name:28} time {long / short:4.1f}x ({long:.2f} s)   {memory}")


@torch.no_grad()
def texts_both_ways(count):
    model = training.Model().to(LOW)
    tokens = torch.randint(training.WORDS, (count, 100))
    shuffled = tokens[torch.randperm(count)].chunk(4)
    return trace_of(model, tokens), trace_of(lambda: [model(part) for part in shuffled])


def ddp(folder, ranks):
    folder.mkdir()
    command = [sys.executable, PROGRAMS / "split_runs.py", folder]
    for process in [subprocess.Popen([*command, str(rank), str(ranks), "ddp"]) for rank in range(ranks)]:
        assert process.wait() == 0
    return folder / "ddp.opscope"


def main():
    torch.set_num_threads(1)
    show_allowances()
    print("Growth")
    show_growth("4,000 to 40,000 tokens", texts_both_ways(40), texts_both_ways(400))
    with tempfile.TemporaryDirectory() as folder:
        plain = trace_of(training.train)
        show_growth("2 to 8 ranks", (plain, ddp(Path(folder, "2"), 2)), (plain, ddp(Path(folder, "8"), 8)))


if __name__ == "__main__":
    main()
