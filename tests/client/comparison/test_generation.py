"""Runs that generate, and choose different tokens."""

import json

import pytest
import torch
from torch import nn

from opscope.client import compare
from opscope.hooks import capture

both_ways = pytest.mark.parametrize("tensors", [True, False], ids=["values", "summaries"])


@torch.no_grad()
def trace_of(dtype=torch.float32, *, tensors=True, lift=0.0, through_item=False, feeds=True, rows=1):
    """Token n is followed by n + 1. After 2, token 7 is so near that bfloat16 takes the earlier, 3."""
    model = nn.Sequential(nn.Embedding.from_pretrained(torch.eye(8)), nn.Linear(8, 8, bias=False))
    model[1].weight.copy_(torch.eye(8).roll(1, 0))
    model[1].weight[7, 2] = 1.001
    model[1].weight[3, 2] += lift
    model, token = model.to(dtype), torch.zeros(rows, dtype=torch.long)
    with capture(tensors=tensors) as trace:
        for position in range(6):
            token = model(token).argmax(-1)
            if through_item or not feeds:
                token = torch.tensor([token.item() if feeds else position // 2 * 2])
    return trace


@both_ways
@pytest.mark.parametrize("through_item", [False, True])
def test_the_first_different_token_is_named_and_nothing_after_it_is_compared(tensors, through_item):
    options = {"tensors": tensors, "through_item": through_item}
    report = compare(trace_of(**options), trace_of(torch.bfloat16, **options))
    assert (report.findings, report.complete) == ([], False)
    assert "at choice 2 (argmax.2.forward): A takes token 7 and B token 3" in str(report)
    assert "Rounding explains it" in str(report)
    assert ("by a margin of 0.001 in A's logits and 0 in B's" in str(report)) == tensors
    assert report.records[-1].record == "argmax.2.forward"


def test_a_token_that_a_fault_changes_is_not_put_down_to_rounding(tmp_path):
    report = compare(trace_of(), trace_of(lift=1.0))
    assert [finding.module for finding in report.findings] == ["1"]
    assert "Rounding does not explain it" in str(report)
    report.save_json(tmp_path / "report.json")
    tokens = json.loads((tmp_path / "report.json").read_text())["tokens"]
    assert (tokens["choice"], tokens["tokens"], tokens["rounding_explains"]) == (2, [7, 3], False)


def test_a_batch_is_followed_up_to_its_first_different_token():
    report = compare(trace_of(), trace_of(torch.bfloat16, rows=3))
    assert report.findings == []
    assert "A takes token 7 and B token 3" in str(report)


def test_a_prediction_that_is_not_fed_back_stops_nothing():
    report = compare(trace_of(feeds=False), trace_of(torch.bfloat16, feeds=False))
    assert (report.findings, report.complete) == ([], True)
