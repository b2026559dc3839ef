"""What a watch costs: each step as a multiple of a plain one, and a whole run from its start to its finding.

Plain and watched stretches take turns on one thread, and a ratio is the median over those pairs, in
processor time. A watch measures more in its first 16 steps: those are left out, except for the large model.
"""

import argparse
import contextlib
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from opscope.client import watch


def llama(width, layers, tokens):
    config = transformers.LlamaConfig(
        vocab_size=512,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 32,
    )
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(512, (4, tokens // 4))
    return model, lambda: model(input_ids=ids, labels=ids).loss


def perceptron():
    layers = [layer for _ in range(4) for layer in (torch.nn.Linear(256, 256), torch.nn.GELU())]
    model, x, y = torch.nn.Sequential(*layers), torch.randn(256, 256), torch.randn(256, 256)
    return model, lambda: (model(x) - y).square().mean()


MODELS = {
    # Each with the steps that are left out of a stretch, those that count, and the pairs of stretches.
    "small Llama": (lambda: llama(64, 2, 128), 16, 33, 15),
    "perceptron": (perceptron, 16, 33, 15),
    "large Llama": (lambda: llama(512, 4, 1024), 1, 2, 5),
}


def step_cost(make, first, length, pairs):
    model, loss = make()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def stretch(block):
        with block as report:
            for step in range(first + length):
                if step == first:
                    start = time.process_time()
                optimizer.zero_grad()
                loss().backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
            seconds = (time.process_time() - start) / length
        assert report is None or (report.complete and report.checked == first + length), report
        return seconds

    times = [(stretch(contextlib.nullcontext()), stretch(watch())) for _ in range(pairs)]
    plain = statistics.median(plain for plain, _ in times)
    return plain, statistics.median(watched / plain for plain, watched in times)


def run_cost(script, rounds):
    """The best of `rounds`, plain and watched: each on the clock, and on the processors."""

    def now():
        return time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    def timed(status, *command):
        start = now()
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return [end - begin for begin, end in zip(start, now(), strict=True)]

    watching = Path(sys.executable).with_name("opscope"), "watch", script, "--json", "watch.json"
    with tempfile.TemporaryDirectory() as folder:
        times = [(timed(0, sys.executable, script), timed(1, *watching)) for _ in range(rounds)]
        [finding] = json.loads(Path(folder, "watch.json").read_text())["findings"]
    assert (finding["op"], finding["step"]) == ("div", 300), finding
    return [min(each) for each in zip(*times, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[*MODELS, "fine-tune"], action="append")
    parser.add_argument("--rounds", type=int, default=2, help="of the fine-tune")
    arguments = parser.parse_args()
    chosen = arguments.only or [*MODELS, "fine-tune"]
    torch.set_num_threads(1)
    for name in filter(chosen.__contains__, MODELS):
        plain, ratio = step_cost(*MODELS[name])
        print(f"{name}: a step of {1e3 * plain:,.1f} ms takes {ratio:.3f} times as long under a watch")
    if "fine-tune" in chosen:
        plain, watched = run_cost(Path(__file__).with_name("watch_fine_tune.py").resolve(), arguments.rounds)
        print(
            f"fine-tune: {watched[0]:.1f} s to its finding, {watched[0] / plain[0]:.2f} times its plain run "
            f"({watched[1] / plain[1]:.2f} in processor time)"
        )


if __name__ == "__main__":
    main()
