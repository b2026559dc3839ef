"""Random ops are judged by their distribution, and dropout by its mask."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from opscope.hooks.auditing.opinions import distribution
from opscope.hooks.frameworks.opinions import Draw

N = 20_000
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


@each_dtype
def test_pytorchs_generators_pass_and_are_checked(audit, dtype):
    def step():
        x, chances = torch.zeros(N, dtype=dtype), torch.rand(N, dtype=dtype)
        torch.randn_like(x), x.uniform_(-3, 5), x.uniform_(100, 101), x.normal_(50, 0.1), x.log_normal_(0, 1)
        x.exponential_(3), x.geometric_(0.3), x.bernoulli_(0.01), x.random_(3, 9), x.float().cauchy_(1, 2)
        torch.bernoulli(chances), torch.poisson(chances * 30), torch.normal(chances * 9, chances + 1)
        torch.randint(7, (N,)), torch.randint(-(2**62), 2**62, (N,)), torch.randperm(N)
        torch.multinomial(chances[:50], N, replacement=True), torch.multinomial(chances.view(-1, 10), 3)
        torch.nn.init.kaiming_uniform_(x.view(100, -1)), torch.nn.init.uniform_(x, b=0.02)
        torch.nn.init.normal_(x, std=0.02)

    report = audit(step)
    assert [finding for finding in report.findings if finding.kind == "wrong"] == []
    assert report.unchecked == []


@pytest.mark.parametrize(
    ("op", "change", "draw", "says"),
    [
        ("normal_", lambda x: x.mul_(1.08), lambda: torch.randn(N), "normal(0, 1)"),
        ("normal_", lambda x: x.clamp_(-2.5, 2.5), lambda: torch.randn(N), "quantiles"),
        ("normal_", lambda x: x.copy_(x[:1024].repeat(20)[:N]), lambda: torch.randn(N), "apart"),
        ("uniform_", lambda x: x[7:8].fill_(1), lambda: torch.rand(9), "such as 1,"),
        ("random_.from", lambda x: x.clamp_(max=8), lambda: torch.randint(10, (N,)), "integers(0, 10)"),
        ("exponential_", lambda x: x.mul_(4), lambda: torch.zeros(N).exponential_(2), "exponential(2)"),
        ("randperm.generator_out", lambda x: x[:1].copy_(x[1]), lambda: torch.randperm(9), "permutation"),
        ("multinomial", lambda x: x[:1].zero_(), lambda: torch.arange(4.0).multinomial(9, True), "such as 0"),
    ],
)
def test_a_faulty_generator_is_found(audit, replace_kernel, op, change, draw, says):
    def kernel(real, *args, **kwargs):
        change(result := real(*args, **kwargs))
        return result

    replace_kernel(op, kernel)
    [finding] = audit(draw).findings
    assert says in finding.message


def test_false_alarms_are_rarer_than_stated(monkeypatch):
    """At a rate that a test can see. A tighter bound than Chernoff's would bring the count nearer to 15."""
    monkeypatch.setattr(distribution, "FALSE_ALARM_RATE", 0.05)
    generator = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        scores = [
            distribution.judge_draws(Draw("normal", (0, 1)), generator.normal(size=500)).score
            for _ in range(300)
        ]
    assert sum(score > 1 for score in scores) <= 15
    assert max(scores) > 0.7


def test_a_few_draws_are_not_called_checked(audit):
    assert [each.op for each in audit(lambda: torch.randn(9) + 1).unchecked] == ["randn"]


@each_dtype
def test_every_form_of_dropout_passes_and_is_checked(audit, dtype):
    def step():
        x = torch.arange(16 * 16 * 9).sin().relu().to(dtype).view(16, 16, 3, 3).requires_grad_()
        results = [
            *(F.dropout(x, 0.1), F.dropout(x * 1, 0.9, inplace=True), F.dropout(x, 0.3, training=False)),
            *(F.dropout1d(x.flatten(2), 0.3), F.dropout2d(x, 0.3), F.dropout3d(x[None], 0.3)),
            *(F.alpha_dropout(x, 0.2, True), F.feature_alpha_dropout(x, 0.2, True)),
            torch.native_dropout(x, 0.4, True)[0],
        ]
        torch.autograd.backward(results, [result.detach().cos() for result in results])

    report = audit(step)
    assert (report.findings, report.unchecked) == ([], [])


@pytest.mark.parametrize(
    ("op", "kernel", "record", "says"),
    [
        (
            "native_dropout",
            lambda real, x, p, train: (real(x, 0.25, train)[0] * 0.75 / 0.8, x > 0),
            "forward",
            "keep",
        ),
        ("native_dropout", lambda real, *args: (real(*args)[0] * 0.8, args[0] > 0), "forward", "1.25 times"),
        ("native_dropout_backward", lambda real, g, mask, s: real(g, mask.flip(0), s), "backward", "kept"),
        ("native_dropout_backward", lambda real, g, mask, s: real(g, mask, 1), "backward", "1.25 times"),
    ],
    ids=["rate", "scale", "mask", "backward's scale"],
)
def test_a_faulty_dropout_is_found(audit, replace_kernel, op, kernel, record, says):
    replace_kernel(op, kernel)
    report = audit(
        lambda: torch.native_dropout(torch.ones(N, requires_grad=True), 0.2, True)[0].sum().backward()
    )
    [finding] = report.findings
    assert (finding.phase, says in finding.message) == (record, True)
