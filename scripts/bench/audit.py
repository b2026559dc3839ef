"""What an audit costs: its time as a multiple of the plain step, and its memory as the run grows.

The timed model has distilgpt2's shape and random weights, so nothing is downloaded. Memory is the most that
the worker and its reference process hold during an audit, less the most during a plain run.
"""

import argparse
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
import torch

from opscope.client import Client, LocalCluster

ROUNDS = 3
BUDGET_MIB = 64


def language_step(model, tokens):
    model.zero_grad()
    model(input_ids=tokens, labels=tokens).loss.backward()


def deep_steps(layers, steps):
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(layers)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for _ in range(steps):
        x = torch.randn(256, 1024)
        for layer in model:
            x = x + layer(x).tanh() / layers
        x.pow(2).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def processes(client):
    worker = psutil.Process(client.workers()[0].pid)
    return [worker, *worker.children()]


def seconds(client, run):
    """On the clock, and on the processors."""

    def now():
        return time.perf_counter(), sum(sum(process.cpu_times()[:2]) for process in processes(client))

    start = now()
    run()
    return [end - begin for begin, end in zip(start, now(), strict=True)]


def peak_mib(client, run):
    with ThreadPoolExecutor(1) as pool:
        watched, running, peak = processes(client), pool.submit(run), 0
        while wait([running], timeout=0.05).not_done:
            peak = max(peak, sum(process.memory_full_info().pss for process in watched))
        running.result()
    return peak / 2**20


def speed():
    from transformers import GPT2Config, GPT2LMHeadModel

    with LocalCluster("cpu:0") as cluster, Client(cluster.address) as client:
        args = client.put(GPT2LMHeadModel(GPT2Config(n_layer=6))), torch.randint(50257, (2, 128))
        report = client.audit(language_step, args)
        assert not report.findings, report
        ratios = []
        for _ in range(ROUNDS):
            plain = seconds(client, lambda: client.run(language_step, *args))
            audited = seconds(client, lambda: client.audit(language_step, args))
            ratios.append([ours / theirs for ours, theirs in zip(audited, plain, strict=True)])
    clock, processor = map(statistics.median, zip(*ratios, strict=True))
    print(f"distilgpt2, batch 2 x 128, {report.checked} records checked, as a multiple of the plain step")
    print(f"  {clock:.1f} on the clock, {processor:.1f} in processor time (bar 12, goal 6)")


def memory():
    os.environ["OPSCOPE_AUDIT_MEMORY_MIB"] = str(BUDGET_MIB)
    print(f"MiB beyond a plain run, with a budget of {BUDGET_MIB}")
    for size in (8, 1), (80, 1), (8, 10):
        with LocalCluster("cpu:0") as cluster, Client(cluster.address) as client:
            client.audit(deep_steps, (1, 1))
            plain = peak_mib(client, lambda size=size: client.run(deep_steps, *size))
            audited = peak_mib(client, lambda size=size: client.audit(deep_steps, size))
        print(f"  {size[0]:2} layers, {size[1]:2} steps: {audited - plain:4.0f} (the plain run: {plain:.0f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["speed", "memory"])
    only = parser.parse_args().only
    os.environ["OMP_NUM_THREADS"] = "1"
    for part in speed, memory:
        if only in (None, part.__name__):
            part()
