import json
import weakref

import pytest
import torch

from opscope.client import audit as audit_here


def layers(count=10):
    x = torch.linspace(1, 2, 32).requires_grad_()
    for _ in range(count):
        x = x.tanh()
    x.sum().backward()


def judged(report, op):
    skipped = {record.record for record in report.unchecked}
    names = (f"{op}.{number}.{phase}" for number in range(10) for phase in ("forward", "backward"))
    return [name for name in names if name not in skipped]


def test_the_first_second_and_eighth_call_of_a_kind_are_judged_in_both_phases(audit):
    report = audit(layers, quick=True)
    assert judged(report, "tanh") == [
        f"tanh.{n}.{phase}" for n in (0, 1, 7) for phase in ("forward", "backward")
    ]
    assert (report.findings, report.complete) == ([], True)


def test_every_form_of_the_report_says_what_was_sampled_and_what_could_be_missed(audit, tmp_path):
    report = audit(layers, quick=True)
    report.save_json(tmp_path / "report.json")
    report.save_html(tmp_path / "report.html")
    sampled = json.loads((tmp_path / "report.json").read_text())["sampled"]
    assert sampled["passed_over"] == {"tanh": 14}
    for text in (str(report), (tmp_path / "report.html").read_text()):
        assert "passed over 14 repeats: tanh (14)" in text
        assert sampled["could_miss"] in text
        assert "No findings in a sample" in text


def test_a_report_that_left_nothing_out_speaks_of_no_sample(audit):
    assert audit(layers).sampled is None
    assert audit(layers, 2, quick=True).sampled is None


@pytest.mark.parametrize(("aten", "phase"), [("tanh", "forward"), ("tanh_backward", "backward")])
def test_a_fault_that_shows_on_each_call_is_found(audit, replace_kernel, aten, phase):
    replace_kernel(aten, lambda real, *args: real(*args) * 1.001)
    [finding] = audit(layers, quick=True).findings
    assert (finding.op, finding.phase, finding.kind) == ("tanh", phase, "wrong")
    assert sum(each.phase == phase for each in finding.repeats) == (9 if phase == "forward" else 2)


@pytest.mark.parametrize(
    "other",
    [lambda x: x[:, :7], lambda x: x.T, lambda x: x.double(), lambda x: x * 1000],
    ids=["shape", "strides", "dtype", "values"],
)
def test_a_call_of_another_kind_is_no_repeat(audit, other):
    def step():
        x = torch.ones(8, 8)
        for each in (x, x, x, other(x), x):
            each.sin()

    assert [record.record for record in audit(step, quick=True).unchecked] == [
        "sin.2.forward",
        "sin.4.forward",
    ]


def roots(bad, root):
    for number in range(6):
        root(torch.tensor([1.0, bad if number == 4 else 2.0]).requires_grad_().clone()).sum().backward()


def test_a_nan_in_a_repeat_is_reported_as_a_full_audit_reports_it(audit):
    [full], [quick] = (audit(roots, -2.0, torch.sqrt, quick=quick).findings for quick in (False, True))
    assert (quick.record, quick.message) == ("sqrt.4.forward", full.message)
    assert quick.evidence.call.inputs[0].tolist() == [1, -2]


@pytest.mark.parametrize(
    ("bad", "root", "record"), [(0.0, torch.sqrt, "sqrt.4.backward"), (-2.0, torch.sqrt_, "sqrt_.4.forward")]
)
def test_a_nan_or_inf_is_named_even_where_the_inputs_are_gone(audit, bad, root, record):
    [finding] = audit(roots, bad, root, quick=True).findings
    assert (finding.record, finding.kind, finding.evidence) == (record, "nonfinite", None)
    assert "was not replayed" in finding.message


def test_a_kernel_that_gives_a_nan_once_is_blamed_though_a_later_op_hides_it(audit, replace_kernel):
    calls = iter(range(100))
    replace_kernel("tanh", lambda real, x: real(x) * (torch.nan if next(calls) == 4 else 1))

    def step():
        for _ in range(6):
            torch.ones(4).tanh().nan_to_num()

    assert [finding.record for finding in audit(step, quick=True).findings] == ["tanh.4.forward"]


def test_an_overflow_in_a_repeat_is_left_to_a_gradient_scaler(audit):
    def step():
        weight = torch.ones(4, requires_grad=True)
        optimizer, scaler = torch.optim.SGD([weight], lr=1e-3), torch.amp.GradScaler("cpu", 64)
        halves = [weight.half() * 8 for _ in range(4)]
        scaler.scale(sum(halves[:3]).float().sum() + halves[3].float().sum() * 500).backward()
        scaler.step(optimizer)

    report = audit(step, quick=True)
    assert report.findings == []
    assert any("gradient scaler" in note for note in report.notes)


def test_an_op_that_writes_in_place_is_judged_from_its_input_as_it_was(audit):
    report = audit(lambda: torch.ones(8).exp_(), quick=True)
    assert (report.findings, report.unchecked) == ([], [])


def test_a_backward_that_overwrites_its_gradient_is_judged_from_the_one_that_it_got(audit):
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 3

        @staticmethod
        def backward(ctx, gradient):
            return gradient.mul_(3)

    def step():
        Triple.apply(torch.randn(8, requires_grad=True)).sin().sum().backward()

    report = audit(step, references={"Triple": lambda x: x * 3}, quick=True)
    assert (report.findings, report.complete) == ([], True)


def test_a_backward_that_only_repeats_have_is_a_gap_until_a_later_call_is_kept(audit):
    def step(rounds):
        x = torch.ones(4, requires_grad=True)
        for _ in range(rounds):
            [x.sin() for _ in range(3)][-1].sum().backward()

    assert "one kind of sin" in next(iter(audit(step, 1, quick=True).unseen))
    assert audit(step, 2, quick=True).complete


def test_a_tensor_that_was_only_summarised_is_not_kept_alive():
    with audit_here(quick=True) as report:
        for _ in range(3):
            result = weakref.ref(torch.ones(4).sin())
        assert result() is None
    assert report.sampled["passed_over"] == {"ones": 1, "sin": 1}
