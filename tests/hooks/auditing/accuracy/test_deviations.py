import pytest
import torch

from opscope.client import audit
from opscope.hooks import Deviation, Vendor, wrap_primitive
from opscope.hooks.auditing.accuracy import deviations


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


def winograd(x, weight):
    """F(2 x 2, 3 x 3), after Lavin and Gray."""
    data = torch.tensor([[1.0, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
    filters = torch.tensor([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
    back = torch.tensor([[1.0, 1, 1, 0], [0, 1, -1, -1]])
    tiles = data @ x.unfold(2, 4, 2).unfold(3, 4, 2) @ data.T
    products = torch.einsum("ncyxij,kcij->nkyxij", tiles, filters @ weight @ filters.T)
    return (back @ products @ back.T).transpose(3, 4).flatten(4).flatten(2, 3)


def test_a_real_winograd_passes_where_a_result_has_no_terms_of_its_own(judged):
    x, weight = torch.randn(2, 1, 34, 34).relu().square(), torch.randn(4, 1, 3, 3).relu()
    assert judged("torch.conv2d", [x, weight], kernel=winograd, device="cuda").fault is None


def test_a_vendors_row_reaches_the_reference_process_and_no_op_of_a_users(monkeypatch, replace_kernel):
    row = Deviation(device="cpu", ops="sin", dtypes=("float32",), bound=200, cause="is a table", source="us")
    monkeypatch.setattr(deviations, "known_deviations", lambda kind, framework, op: [row] * (op == "sin"))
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


@pytest.mark.parametrize(
    "mistake",
    [{"ops": ["sin"]}, {"dtypes": "bfloat16"}, {"phases": ("fwd",)}, {"bound": 0}, {"device": "cpu"}],
)
def test_a_row_that_would_apply_elsewhere_than_it_says_is_refused(mistake):
    row = {"device": "toy", "ops": "sin", "dtypes": ("float32",), "bound": 9, "cause": "", "source": ""}
    assert Vendor(kind="toy", deviations=[Deviation(**row)]).deviations
    with pytest.raises((TypeError, ValueError), match=next(iter(mistake))):
        Vendor(kind="toy", deviations=[Deviation(**row | mistake)])
