"""An eager trace against one in which the model, or its blocks, are compiled."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from opscope.client import compare
from opscope.hooks import capture

pytestmark = pytest.mark.slow
both_ways = pytest.mark.parametrize("tensors", [True, False], ids=["values", "summaries"])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


def backend_with(gelu):
    def backend(graph, inputs):
        for node in graph.graph.find_nodes(op="call_function", target=F.gelu):
            node.target = gelu
        graph.recompile()
        return graph.forward

    return backend


def by_formula(x):
    return x * 0.5 * (1 + torch.erf(x / 2**0.5))


def larger(x):
    return F.gelu(x) * 1.05


def steeper(x):
    return F.gelu(x) + 0.05 * (x - x.detach())


def trace_of(gelus=None, *, whole=False, dtype=torch.float32, tensors=True):
    """`gelus` has what each block that is compiled takes for GELU."""
    torch.manual_seed(0)
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(8, 16), Block(), Block(), Block(), nn.Linear(16, 4)).to(dtype)
    run, x = model, torch.randn(6, 8).to(dtype)
    if whole:
        run = torch.compile(model, backend=backend_with(gelus))
    for index, gelu in gelus.items() if gelus and not whole else ():
        model[index] = torch.compile(model[index], backend=backend_with(gelu))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with capture(tensors=tensors) as trace:
        for _ in range(2):
            optimizer.zero_grad()
            run(x).square().mean().backward()
            optimizer.step()
    return trace


@both_ways
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("whole", [False, True], ids=["blocks", "whole"])
def test_a_right_region_stands_for_its_ops_and_leaves_none_over(whole, dtype, tensors):
    eager = trace_of(dtype=dtype, tensors=tensors)
    gelus = by_formula if whole else dict.fromkeys([1, 2], by_formula)
    compiled = trace_of(gelus, whole=whole, dtype=dtype, tensors=tensors)
    for report in (compare(eager, compiled), compare(compiled, eager)):
        assert (report.findings, report.unmatched, report.complete) == ([], [], True), report
        regions = [each for each in report.records if each.record.startswith("compiled")]
        assert [each.status for each in regions] == ["agrees"] * (4 if whole else 8)


@both_ways
@pytest.mark.parametrize(("gelu", "phase"), [(larger, "forward"), (steeper, "backward")])
def test_a_wrong_region_is_blamed_and_its_neighbours_are_not(gelu, phase, tensors):
    eager, compiled = trace_of(tensors=tensors), trace_of({1: by_formula, 2: gelu}, tensors=tensors)
    for report in (compare(eager, compiled), compare(compiled, eager)):
        assert [(each.op, each.phase, each.module) for each in report.findings] == [("compiled", phase, "2")]
