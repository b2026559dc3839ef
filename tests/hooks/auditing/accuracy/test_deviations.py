import pytest
import torch

from opscope.client import audit
from opscope.hooks import wrap_primitive
from opscope.hooks.auditing.accuracy import deviations
from opscope.hooks.auditing.accuracy.deviations import Deviation


@pytest.mark.parametrize(
    ("device", "size", "error", "passes"),
    [("cuda", 3, 3e-5, True), ("cuda", 3, 3e-4, False), ("cuda", 2, 3e-5, False), ("npu", 3, 3e-5, False)],
)
def test_winograds_error_is_allowed_only_where_it_is_known(judged, device, size, error, passes):
    tensors = [torch.randn(2, 8, 8, 8).relu(), torch.randn(8, 8, size, size)]
    gradient = torch.randn(2, 8, 9 - size, 9 - size)
    options = {"gradient": gradient, "device": device}
    assert judged("torch.conv2d", tensors, **options).notes == ()
    judgement = judged("torch.conv2d", tensors, change=lambda w: w + error * w.std(), **options)
    assert (judgement.fault is None) == passes
    assert ["Winograd" in note for note in judgement.notes] == [True] * passes


def test_a_registered_row_reaches_the_reference_process_and_no_op_of_a_users(monkeypatch, replace_kernel):
    monkeypatch.setattr(deviations, "_known", [])
    row = Deviation(device="cpu", ops="sin", dtypes=("float32",), bound=200, cause="is a table", source="us")
    deviations.register([row])
    replace_kernel("sin", lambda real, x: real(x) * 1.00001)
    x = torch.linspace(0.1, 1, 50)
    with audit() as report:
        x.sin()
        wrap_primitive(torch.sin, "sin", reference=torch.sin)(x)
    assert [finding.record for finding in report.findings] == ["sin.1.forward"]
    assert report.notes == [
        "On cpu, sin is a table. That is a known deviation, so it was allowed 200 eps more (us)."
    ]


@pytest.mark.parametrize(("rows", "passes"), [(200, True), (1500, False)])
def test_a_16_bit_sum_of_parameters_gradients_is_a_note_until_it_stalls(rows, passes):
    torch.manual_seed(0)
    layer, x = torch.nn.LayerNorm(16).bfloat16(), torch.randn(rows, 16).bfloat16()
    gradient, threads = torch.rand(rows, 16).bfloat16(), torch.get_num_threads()
    torch.set_num_threads(1)  # Each thread has a total of its own.
    try:
        with audit() as report:
            layer(x).backward(gradient)
    finally:
        torch.set_num_threads(threads)
    assert (not report.findings, any("in 16 bits" in note for note in report.notes)) == (passes, passes)
