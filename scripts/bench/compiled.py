"""Audits of training steps under Inductor: false alarms, a planted fault, and the cost beside an eager audit.

    compiled.py clean [NAME...]   how much of its allowance each correct step uses
    compiled.py planted           a lowering that is 2% off, in a two-layer Llama
    compiled.py cost              processor time, once everything is compiled

A first run spends most of an hour in the C++ compiler.
"""

import argparse
import contextlib
import statistics
import time

import psutil
import torch
from calibration_models import HELD_OUT, SETTINGS, TUNING

from opscope.client import audit

ARCHITECTURES = ("llama", "long sums", "resnet", "gpt2", "unet", "graph", "vit", "t5", "convnext", "bert")
PRECISIONS = ("float32", "bfloat16", "autocast-bfloat16")
ROUNDS = 3


def training_step(build, precision, compiled=True):
    torch.compiler.reset()
    torch.manual_seed(0)
    dtype, autocast, _ = SETTINGS[precision]
    model, loss_in = build()
    model.to(dtype).train()
    loss_in = torch.compile(loss_in) if compiled else loss_in

    def step():
        model.zero_grad()
        with torch.autocast("cpu", autocast, enabled=bool(autocast)):
            loss = loss_in(dtype)
        loss.backward()

    return step


def audited(step):
    with audit() as report:
        step()
    return report


def processor_seconds():
    """Of this process, the reference process, and the compilers that have run."""
    own = psutil.Process()
    return sum(sum(each.cpu_times()[:4]) for each in (own, *own.children()))


def clean(names, precisions):
    print("| Architecture | Precision | Passes judged | Highest share of the allowance | wrong | Complete |")
    for precision in precisions:
        for name in names or ARCHITECTURES:
            report = audited(training_step({**TUNING, **HELD_OUT}[name], precision))
            rows = [row.verdict for row in report._rows() if row.verdict.op == "compiled"]
            scores = [verdict.score for verdict in rows if verdict.score is not None]
            wrong = [finding for finding in report.findings if finding.kind == "wrong"]
            figures = (
                f"{len(scores)} of {len(rows)}",
                f"{max(scores, default=0):.2f}",
                len(wrong),
                report.complete,
            )
            print(f"| {name} | {precision} | {' | '.join(map(str, figures))} |", flush=True)
            if wrong or not report.complete:
                print(report, flush=True)


@contextlib.contextmanager
def lowering_that_is_off():
    from torch._inductor import config, lowering

    right = lowering.lowerings[torch.ops.aten.rsqrt.default]
    lowering.lowerings[torch.ops.aten.rsqrt.default] = lambda x: lowering.mul(right(x), 1.02)
    try:
        # No key of the caches knows of the lowering.
        with config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
            yield
    finally:
        lowering.lowerings[torch.ops.aten.rsqrt.default] = right


def planted(precisions):
    for precision in precisions[:2]:
        with lowering_that_is_off():
            step = training_step(TUNING["llama"], precision)
            start = time.perf_counter()
            step()
            compiled, processor = time.perf_counter(), processor_seconds()
            print(audited(step))
        clock, processor = time.perf_counter() - compiled, processor_seconds() - processor
        print(f"{precision}: the program compiles in {compiled - start:.0f} s. Its audit takes", end=" ")
        print(f"{clock:.0f} s, and {processor:.0f} s of processor time\n")


def cost(precisions):
    def wide():
        sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_attention_heads": 8, "head_dim": 64}
        return TUNING["llama"](**sizes)

    for name, build in (("llama", TUNING["llama"]), ("llama, 512 wide", wide), ("resnet", TUNING["resnet"])):
        for precision in precisions[:2]:
            seconds = []
            for is_compiled in (False, True):
                step, rounds = training_step(build, precision, is_compiled), []
                audited(step)
                for _ in range(ROUNDS):
                    start = processor_seconds()
                    audited(step)
                    rounds.append(processor_seconds() - start)
                seconds.append(statistics.median(rounds))
            eager, compiled = seconds
            print(f"{name}, {precision}: {compiled:.2f} s over {eager:.2f} s = {compiled / eager:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", nargs="?", choices=("clean", "planted", "cost"))
    parser.add_argument("names", nargs="*")
    parser.add_argument("--precisions", type=lambda text: text.split(","), default=PRECISIONS)
    arguments = parser.parse_args()
    if arguments.part in (None, "clean"):
        clean(arguments.names, arguments.precisions)
    if arguments.part in (None, "planted"):
        planted(arguments.precisions)
    if arguments.part in (None, "cost"):
        cost(arguments.precisions)
