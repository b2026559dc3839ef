"""Bypassed ops give what a sound device would, whatever the device's own kernels do."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from opscope.client import audit
from opscope.hooks import Trace, capture, wrap_primitive


def in_place(x):
    y = x * 2
    y[1:].relu_()
    return y


def into_out(x):
    return x * torch.exp(x.detach(), out=torch.empty(0))


def with_statistics(x):
    mean, variance = torch.zeros(5), torch.ones(5)
    return F.batch_norm(x, mean, variance, training=True) * variance + mean


def under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return F.linear(x, x)


PROGRAMS = {
    "gelu": F.gelu,
    "relu": in_place,
    "exp": into_out,
    "batch_norm": with_statistics,
    "linear": under_autocast,
    "mul": lambda x: x * x,
    "max": lambda x: x.max(1).values + x.max(1).indices,
    "cat": lambda x: torch.cat([x, x.t().exp().t()]),
    "gt": lambda x: x * (x > 0.1),
    "nonzero": lambda x: x * torch.nonzero(x > 0).sum(),
    "tanh": lambda x: checkpoint(torch.tanh, x.t(), use_reentrant=False),
    "sum": lambda x: x.sum(0, dtype=torch.float64),
}


def results_of(program):
    x = torch.randn(4, 5, generator=torch.Generator().manual_seed(0), requires_grad=True)
    y = program(x)
    y.backward(torch.linspace(-1, 2, y.numel()).reshape(y.shape).to(y.dtype))
    return y.detach(), x.grad


@pytest.mark.parametrize("op", PROGRAMS)
def test_results_gradients_and_records_are_those_of_the_op(op):
    with capture() as plain:
        expected = results_of(PROGRAMS[op])
    with capture(bypass=op) as trace:
        got = results_of(PROGRAMS[op])
    tolerance = {"atol": 0.03, "rtol": 0.02} if op == "linear" else {}
    torch.testing.assert_close(got, expected, check_stride=True, **tolerance)
    assert {record.name for record in plain} <= {record.name for record in trace}
    assert {record.op for record in plain} == {record.op for record in trace}
    assert all(record.bypassed == (record.op.rstrip("_") == op) for record in trace)
    assert trace.notes == [note for note in trace.notes if "was bypassed" in note] != []


def test_a_result_is_the_float64_one_rounded_once():
    x = torch.rand(3000, generator=torch.Generator().manual_seed(0)).bfloat16()
    with capture(bypass="cumsum"):
        got = x.cumsum(0)
    assert torch.equal(got, x.double().cumsum(0).bfloat16())


@pytest.mark.slow
def test_a_custom_op_runs_as_its_reference_and_never_without_one():
    broken = wrap_primitive(lambda x: x * 3, "Double")
    with audit(bypass="Double", references={"Double": lambda x: x * 2}) as report:
        y, gradient = results_of(broken)
    assert (gradient[0, 0], report.bypassed, report.findings) == (-2, ["Double"], [])
    with capture(bypass="Double") as trace:
        assert torch.allclose(results_of(broken)[0], y * 1.5)
    assert "not bypassed: it is a custom op with no reference" in trace.notes[0]


@pytest.mark.slow
def test_filters_choose_what_is_recorded_and_not_what_is_bypassed():
    double = wrap_primitive(lambda x: x * 3, "Double", reference=lambda x: x * 2)
    for filters in ({"ops": "ones"}, {"steps": 5}, {"level": "module"}):
        with capture(bypass="Double", **filters):
            assert double(torch.ones(1)).item() == 2


def test_a_report_lists_what_was_bypassed_and_is_not_complete():
    with audit(bypass=["gelu", "sillu"]) as report:
        F.silu(F.gelu(torch.ones(3)))
    assert (report.bypassed, report.complete) == (["gelu"], False)
    assert "Bypassed: gelu." in repr(report) and "1 record bypassed" in repr(report)
    assert "No op named 'sillu' ran" in report.notes[0] and "Did you mean silu?" in report.notes[0]


def test_a_trace_file_keeps_the_mark(tmp_path):
    with capture(bypass="exp", path=tmp_path / "run.opscope"):
        torch.ones(2).exp()
    assert [record.bypassed for record in Trace.load(tmp_path / "run.opscope")] == [False, True]


@pytest.mark.parametrize("given", [3, [None], torch.exp])
def test_anything_but_names_is_refused(given):
    with pytest.raises(ValueError, match="bypass must be an op's name"), capture(bypass=given):
        pass
