"""One batch against micro-batches, and whole sequences against padded ones and chunks, in one process."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from opscope.client import compare
from opscope.hooks import capture, wrap_primitive

split_runs = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[3] / "programs" / "split_runs.py")))


def trace_of(function, *args, tensors=True, **kwargs):
    torch.manual_seed(0)
    with capture(tensors=tensors) as trace:
        function(*args, **kwargs)
    return trace


def blamed(report):
    return [(finding.module, finding.phase) for finding in report.findings]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_accumulation_is_clean_and_a_mean_of_means_is_blamed_on_the_loss(dtype):
    plain = trace_of(split_runs.train, dtype=dtype)
    even = compare(plain, trace_of(split_runs.train, share=lambda batch: batch.chunk(4), dtype=dtype))
    assert (even.findings, even.complete) == ([], True)
    uneven = trace_of(split_runs.train, share=lambda batch: batch.split([1, 7]), dtype=dtype)
    [finding] = compare(plain, uneven).findings
    assert (finding.op, finding.phase, finding.step) == ("cross_entropy", "backward", 0)
    assert "a mean of means" in finding.message


def train_images(parts, norm, *, divides=True, steps=True):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), norm(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 5))
    images, labels = torch.randn(8, 3, 6, 6), torch.randint(5, (8,))
    for x, y in zip(images.chunk(parts), labels.chunk(parts), strict=True):
        (nn.CrossEntropyLoss()(model(x), y) / (parts if divides else 1)).backward()
    if steps:
        torch.optim.SGD(model.parameters(), 0.1).step()


def group_norm(channels):
    return nn.GroupNorm(2, channels)


def test_a_batch_norm_is_where_micro_batches_part_from_the_whole():
    assert blamed(compare(*(trace_of(train_images, n, nn.BatchNorm2d) for n in (1, 2)))) == [("1", "forward")]
    assert blamed(compare(*(trace_of(train_images, n, group_norm) for n in (1, 2)))) == []


def test_micro_batches_that_are_summed_are_said_to_be():
    summed = trace_of(train_images, 4, group_norm, divides=False)
    [finding] = compare(trace_of(train_images, 1, group_norm), summed).findings
    assert "4 times as large, as if summed over 4 micro-batches and not averaged" in finding.message


def test_gradients_that_no_optimizer_took_leave_the_comparison_incomplete():
    report = compare(*(trace_of(train_images, n, group_norm, steps=False) for n in (1, 2)))
    assert (report.findings, report.complete) == ([], False)
    assert "no optimizer took a step" in str(report)


class Streaming(nn.Module):
    def __init__(self, remembers):
        super().__init__()
        self.first, self.second = nn.Conv1d(4, 12, 1), nn.Conv1d(12, 10, 3)
        self.remembers, self.tail = remembers, torch.zeros(2, 12, 2)

    def forward(self, x):
        x = torch.cat([self.tail, self.first(x).tanh()], -1)
        self.tail = x[..., -2:] * self.remembers
        return self.second(x)


@torch.no_grad()
def stream(chunks, remembers=True):
    model = Streaming(remembers)
    for chunk in torch.randn(2, 4, 30).chunk(chunks, -1):
        model(chunk)


def test_chunks_of_a_signal_whose_channels_come_first_are_compared():
    whole = trace_of(stream, 1)
    report = compare(whole, trace_of(stream, 3))
    assert (report.findings, report.complete) == ([], True), report
    assert blamed(compare(whole, trace_of(stream, 3, remembers=False))) == [("second", "forward")]


class Pooling(nn.Module):
    def forward(self, x, mask):
        return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.pool, self.head = nn.Embedding(9, 16), Pooling(), nn.Linear(16, 3)

    def forward(self, tokens, mask):
        return self.head(self.pool(self.embed(tokens), mask))


@torch.no_grad()
def classify(size, masks=True):
    model, texts = Classifier(), [torch.randint(9, (length,)) for length in (7, 2, 4, 5)]
    for start in range(0, 4, size):
        batch = texts[start : start + size]
        mask = pad_sequence([torch.ones(len(text)) for text in batch], True, float(not masks))
        model(pad_sequence(batch, True), mask)


def test_padding_that_is_pooled_is_blamed_on_the_pooling():
    alone = trace_of(classify, 1)
    assert blamed(compare(alone, trace_of(classify, 4))) == []
    assert blamed(compare(alone, trace_of(classify, 4, masks=False))) == [("pool", "forward")]


def test_summaries_of_other_batches_are_refused_with_advice():
    with pytest.raises(ValueError, match="Capture both runs with --tensors"):
        compare(*(trace_of(classify, size, tensors=False) for size in (1, 4)))


def test_a_layer_that_works_in_chunks_is_compared_by_its_result():
    def in_chunks(model, order):
        mlp = model.blocks[1].mlp
        plain = mlp.forward
        mlp.forward = lambda x: torch.cat([plain(part) for part in x.chunk(2, 1)][::order], 1)
        return model

    plain = trace_of(split_runs.train)
    right, wrong = (trace_of(split_runs.train, lambda model, n=n: in_chunks(model, n)) for n in (1, -1))
    assert blamed(compare(plain, right)) == []
    assert blamed(compare(plain, wrong)) == [("blocks.1", "forward")]


def test_inputs_of_other_shapes_are_not_called_the_same():
    short, long = (trace_of(F.gelu, torch.ones(1, length, 64)) for length in (1, 7))
    [finding] = compare(short, long).findings
    assert finding.message.endswith("It takes tensors of the shapes [1, 1, 64] in A, and [1, 7, 64] in B.")


def train_towers(parts, *, decay=0.0):
    """Both have a module `0`. A ranking ignores the last bias, so its gradient is rounding alone."""
    towers = [nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 1)) for _ in range(2)]
    optimizer = torch.optim.AdamW(nn.ModuleList(towers).parameters(), 0.01, eps=1e-12, weight_decay=decay)
    for batch in torch.randn(3, 8, 2, 6):
        optimizer.zero_grad()
        for pairs in batch.chunk(parts):
            scores = (towers[0](pairs) + towers[1](pairs))[..., 0]
            (-scores.log_softmax(-1)[:, 0].mean() / parts).backward()
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.01)
        optimizer.step()


def test_later_steps_allow_for_what_adam_makes_of_noise_and_no_more():
    plain = trace_of(train_towers, 1)
    assert blamed(compare(plain, trace_of(train_towers, 4))) == []
    first = compare(plain, trace_of(train_towers, 4, decay=1.0)).findings[0]
    assert (first.module, first.step) == ("0", 1)
    assert "when they were last updated" in first.message


class Experts(nn.Module):
    def __init__(self, capacity):
        super().__init__()
        self.gate, self.capacity = nn.Linear(16, 4), capacity
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        chosen, mixed = self.gate(x).argmax(-1), torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows = (chosen == number).nonzero()[: self.capacity, 0]
            mixed = mixed.index_add(0, rows, expert(x[rows]))
        return mixed


@torch.no_grad()
def route(parts, dtype=torch.float32, capacity=None):
    model = nn.Sequential(Experts(capacity), nn.Linear(16, 8)).to(dtype)
    for part in torch.randn(2000, 16).to(dtype).chunk(parts):
        model(part)


def test_a_few_tokens_that_rounding_routes_elsewhere_are_no_finding_and_dropped_ones_are():
    plain = trace_of(route, 1)
    report = compare(plain, trace_of(route, 2, torch.bfloat16))
    assert blamed(report) == [] and "amplifies" in {record.status for record in report.records}
    assert blamed(compare(plain, trace_of(route, 2, capacity=200))) == [("0", "forward")]


def test_a_kernel_that_gives_a_wrong_shape_is_still_blamed_itself():
    def run(keeps):
        model = nn.Sequential(nn.Linear(4, 4), nn.Identity(), nn.Linear(4, 4))
        model[1].forward = lambda x: wrap_primitive(lambda x: x[:keeps] * 2, "kernel")(x).tanh()
        model(torch.randn(6, 4))

    assert compare(trace_of(run, 6), trace_of(run, 5)).findings[0].op == "kernel"


def test_rows_that_the_split_run_skips_are_listed():
    def run(rows):
        nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))(torch.randn(6, 4)[:rows])

    report = compare(trace_of(run, 6), trace_of(run, 4))
    assert report.findings == []
    assert "Only in A: 2 of the 6 rows of linear.1.forward in 1" in str(report)
