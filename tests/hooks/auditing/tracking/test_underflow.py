import torch

from opscope.client import audit


def test_an_underflow_that_runs_down_a_backward_pass_is_one_finding():
    x, gradient = torch.linspace(1, 2, 64).half().requires_grad_(), torch.logspace(-7, -3, 64).half()
    with audit() as report:
        y = x * 0.001
        y = y / 1000
        y.backward(gradient)
    [finding] = report.findings
    assert (finding.record, finding.rule) == ("div.0.backward", "underflow")
    assert [repeat.record for repeat in finding.repeats] == ["mul.0.backward"]


def test_an_underflow_is_repeated_by_what_it_taints_and_by_nothing_else():
    small = torch.logspace(-12, -5, 64)
    with audit() as report:
        kept = small.half()
        kept / 1000
        (small / 2).half()
    assert [(finding.record, len(finding.repeats)) for finding in report.findings] == [
        ("half.0.forward", 1),
        ("half.1.forward", 0),
    ]
