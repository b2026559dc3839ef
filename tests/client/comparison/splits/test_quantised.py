"""Quantised layers against the float ones that they were made from."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from opscope.client import compare
from opscope.hooks import capture


class Quantised(nn.Module):
    def __init__(self, linear, levels, clipped):
        super().__init__()
        self.scale = linear.weight.abs().amax(1, keepdim=True) / levels * clipped
        self.weight = (linear.weight / self.scale).round().clamp(-levels, levels).to(torch.int8)
        self.bias = linear.bias

    def forward(self, x):
        return F.linear(x, self.weight * self.scale, self.bias)


@torch.no_grad()
def trace_of(levels=None, clipped=None, tensors=True):
    torch.manual_seed(0)
    model = nn.Sequential(*(each for _ in range(5) for each in (nn.Linear(48, 48), nn.LayerNorm(48))))
    x = torch.randn(20, 48)
    for index in range(0, len(model), 2) if levels else ():
        model[index] = Quantised(model[index], levels, (clipped or {}).get(index, 1))
    with capture(tensors=tensors) as trace:
        model(x)
    return trace


@pytest.mark.parametrize("tensors", [True, False], ids=["values", "summaries"])
@pytest.mark.parametrize("levels", [127, 7])
def test_an_even_loss_is_a_note_and_the_layer_that_does_the_damage_is_the_finding(levels, tensors):
    plain = trace_of(tensors=tensors)
    even = compare(plain, trace_of(levels, tensors=tensors))
    assert (even.findings, even.complete) == ([], True)
    assert f"Quantisation in B, to about {2 * levels + 2} levels" in str(even)
    damaged = compare(plain, trace_of(levels, {6: 0.1}, tensors=tensors))
    assert [finding.module for finding in damaged.findings] == ["6"]


def test_causes_are_ranked_by_their_share_of_the_error():
    report = compare(trace_of(), trace_of(127, {2: 0.75, 6: 0.1}))
    assert [finding.module for finding in report.findings] == ["6", "2"]
    assert report.shares["6"] > 0.8 > 0.1 > report.shares["2"] > report.shares["0"]
    assert sum(report.shares.values()) == pytest.approx(1)
    assert "Shares of the error: 6 (" in str(report)


@torch.no_grad()
def test_a_huge_channel_does_not_hide_the_damage_to_the_others():
    def trace(quantised):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32), nn.ReLU())
        model[1].weight[0] *= 60
        with capture(tensors=True) as recorded:
            for layer in model[:2] if quantised else ():
                scale = layer.weight.abs().max() / 127
                layer.weight.copy_((layer.weight / scale).round() * scale)
            model(torch.randn(9, 32))
        return recorded

    assert [finding.module for finding in compare(trace(False), trace(True)).findings] == ["1"]
