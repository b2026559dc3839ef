"""A graph that runs again after the program has changed, through real gaps in Dynamo's guards."""

import random

import pytest
import torch
from torch import nn

from opscope.hooks.adapters.torch.compiled.stale_graph import is_due

pytestmark = pytest.mark.slow
X = torch.linspace(-1, 1, 6)


def hook_added_later():
    layer = nn.Linear(6, 6)

    def double(module, inputs, output):
        return output * 2  # stale

    return lambda x: layer(x).tanh(), lambda: layer.register_forward_hook(double)


def sign_of_zero():
    sign = [0.0]

    def block(x):
        shifted = x + 2
        return torch.copysign(shifted, sign[0])  # stale

    return block, lambda: sign.__setitem__(0, -0.0)


def constant_that_changes():
    gain, state = [2], torch.zeros(6)

    @torch.compiler.assume_constant_result
    def current_gain():
        return gain[0]

    def block(x):
        state.copy_(x.sin() * current_gain())  # stale
        torch._dynamo.graph_break()
        return state + 1

    return block, lambda: gain.__setitem__(0, 3)


@pytest.mark.parametrize("build", [hook_added_later, sign_of_zero, constant_that_changes])
def test_a_stale_graph_is_traced_to_the_line_that_changed(audited, build):
    block, change = build()
    fast, results = torch.compile(block, backend="eager"), []

    def program():
        results.append(fast(X))
        change()
        results.extend([fast(X), fast(X)])

    report = audited(program)
    if torch.allclose(results[1], block(X)):
        pytest.skip("this PyTorch has a guard for it")
    [finding] = report.findings
    assert (finding.kind, finding.stage, finding.lines) == ("wrong", "dynamo", (finding.line,))
    assert dict(finding.source)[finding.line].endswith("# stale")
    assert "the program now calls" in finding.message and len(finding.repeats) == 1
    assert torch.equal(results[0], results[1])  # The audit left the stale graph in place.
    torch.compiler.reset()
    assert torch.allclose(fast(X), block(X))


def test_tracing_again_repeats_nothing_and_blames_no_graph_that_is_right(audited):
    seen, norm = [], nn.BatchNorm1d(3)

    def block(x, scale):
        seen.append(len(x))
        hidden = nn.functional.dropout(norm(x) * scale, 0.5)
        return hidden.view(x.shape[0] * 3) / x.shape[0] ** 0.5

    def draws(x):
        return x * random.uniform(1, 2)

    def run():
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        torch.manual_seed(0)
        random.seed(0)
        fast, drawing = torch.compile(block, backend="eager"), torch.compile(draws, backend="eager")
        results[:] = [drawing(fast(torch.randn(rows, 3), rows / 8)) for rows in (4, 5, 6, 7, 4)]
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])

    results, graphs = [], []
    with torch._dynamo.config.patch(recompile_limit=20):
        run()
        plain = list(results)
        seen.clear()
        report = audited(run)
    assert not report.findings and not report.notes and report.complete, report
    assert all(map(torch.equal, results, plain)) and graphs[0] == graphs[1]
    assert seen == [4, 5, 6, 7, 4] and norm.num_batches_tracked == 10


def test_a_large_graph_is_traced_again_late_and_rarely():
    assert [calls for calls in range(2, 70) if is_due(calls, ops=10)] == [2, 3, 4, 8, 16, 32, 64]
    assert [calls for calls in range(2, 70) if is_due(calls, ops=500)] == [32, 64]
