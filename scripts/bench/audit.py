"""What an audit costs: its time as a multiple of the plain step, and its memory.

The timed models have random weights, so nothing is downloaded. Memory is the most that the worker and its
reference process hold during an audit, less the most during a plain run.
"""

import argparse
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import psutil
import torch

from opscope.client import Client, LocalCluster

BUDGET_MIB = 64
OPS = {
    "bfloat16 softmax": (partial(torch.softmax, dim=-1), torch.bfloat16, lambda n: [(n, n)]),
    "bfloat16 silu": (torch.nn.functional.silu, torch.bfloat16, lambda n: [(n, n)]),
    "bfloat16 linear": (torch.nn.functional.linear, torch.bfloat16, lambda n: [(4 * n, 512), (n // 2, 512)]),
    "float32 mul": (torch.mul, torch.float32, lambda n: [(n, n), (n,)]),
}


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
        while wait([running], timeout=0.02).not_done:
            peak = max(peak, sum(process.memory_full_info().pss for process in watched))
        running.result()
    return peak / 2**20


def compare_times(title, model, tokens, rounds):
    with LocalCluster("cpu:0") as cluster, Client(cluster.address) as client:
        args = client.put(model), tokens
        client.audit(
            language_step, (args[0], tokens[:, :8]), quick=True
        )  # Both processes import all they need.
        client.run(language_step, *args)
        ratios, reports, steps = {False: [], True: []}, {}, []

        def audit(quick):
            reports[quick] = client.audit(language_step, args, quick=quick)

        for _ in range(rounds):
            for quick in ratios:
                steps.append(plain := seconds(client, lambda: client.run(language_step, *args)))
                audited = seconds(client, partial(audit, quick))
                ratios[quick].append([ours / theirs for ours, theirs in zip(audited, plain, strict=True)])
    print(f"{title}, as a multiple of the plain step's {statistics.median(cpu for _, cpu in steps):.1f} s")
    for quick, report in reports.items():
        assert report.complete and not report.findings, report
        clock, processor = map(statistics.median, zip(*ratios[quick], strict=True))
        label = "--quick" if quick else "default"
        print(f"  {label}: {clock:.1f} on the clock, {processor:.1f} in processor time")


def llama(options):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {
        "hidden_size": 1024,
        "intermediate_size": 2816,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
    }
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=8, **sizes)).bfloat16()
    title = f"A bfloat16 Llama of {model.num_parameters() / 1e6:.0f}M parameters on 1,024 tokens"
    compare_times(title, model, torch.randint(32000, (1, 1024)), options.rounds)


def gpt2(options):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=6))
    compare_times(
        "A float32 distilgpt2, batch 2 x 128", model, torch.randint(50257, (2, 128)), options.rounds
    )


def operands(name, length):
    """The op's inputs, and a gradient for its output."""
    function, dtype, shapes = OPS[name]
    inputs = [torch.randn(shape, dtype=dtype) for shape in shapes(length)]
    return inputs, torch.randn_like(function(*inputs))


def one_op(name, tensors, backward):
    """Gives the MiB of the tensors of its last pass."""
    inputs = [tensor.requires_grad_(backward) for tensor in tensors[0]]
    output = OPS[name][0](*inputs)
    if backward:
        torch.autograd.grad(output, inputs, tensors[1])
    return (output.nbytes + (1 + backward) * sum(tensor.nbytes for tensor in inputs)) / 2**20


def ops(_):
    print("Peak memory beyond a plain run, over the op's tensors: forward alone, and with its backward pass")
    with LocalCluster("cpu:0") as cluster, Client(cluster.address) as client:
        for name in OPS:
            client.audit(one_op, (name, operands(name, 64), True))
            tensors = client.put(operands(name, 4096))
            figures = []
            for args in (name, tensors, False), (name, tensors, True):
                size = client.run(one_op, *args)
                plain = peak_mib(client, partial(client.run, one_op, *args))
                audited = peak_mib(client, partial(client.audit, one_op, args))
                figures.append(f"{(audited - plain) / size:.1f} x {size:.0f} MiB")
            print(f"  {name}: {', '.join(figures)}")


def growth(_):
    os.environ["OPSCOPE_AUDIT_MEMORY_MIB"] = str(BUDGET_MIB)
    print(f"MiB beyond a plain run, with a budget of {BUDGET_MIB}")
    for size in (8, 1), (80, 1), (8, 10):
        with LocalCluster("cpu:0") as cluster, Client(cluster.address) as client:
            client.audit(deep_steps, (1, 1))
            plain = peak_mib(client, lambda size=size: client.run(deep_steps, *size))
            audited = peak_mib(client, lambda size=size: client.audit(deep_steps, size))
        print(f"  {size[0]:2} layers, {size[1]:2} steps: {audited - plain:4.0f} (the plain run: {plain:.0f})")


if __name__ == "__main__":
    parts = llama, gpt2, ops, growth
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[part.__name__ for part in parts])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.manual_seed(0)
    for part in parts:
        if options.only in (None, part.__name__):
            part(options)
