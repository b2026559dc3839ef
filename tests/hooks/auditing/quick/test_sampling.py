import pytest
import torch


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr("opscope.hooks.auditing.quick.sampling.SAMPLED_BLOCK", 256)
    monkeypatch.setattr("opscope.hooks.auditing.quick.sampling.LARGE", 128 * 256)


def sines(rows):
    x = torch.ones(rows, 256)
    for _ in range(2):
        x.sin()


def shares(report):
    return {each["record"]: each["share"] for each in report.sampled["in_part"]}


def test_a_first_call_is_sampled_only_if_it_is_large_and_a_repeat_always(audit):
    assert shares(audit(sines, 128, quick=True)) == {"sin.1.forward": 1 / 128}
    report = audit(sines, 256, quick=True)
    assert shares(report) == {"sin.0.forward": 4 / 256, "sin.1.forward": 1 / 256}
    assert "judged only some rows of 2 records: sin (2)" in str(report)
    assert "a few rows of a large op" in report.sampled["could_miss"]


@pytest.mark.parametrize("index", [(0, 0), (255, 255)], ids=str)
def test_a_fault_at_either_end_of_a_large_call_gives_the_finding_of_a_full_audit(
    audit, replace_kernel, index
):
    replace_kernel("sin", lambda real, x: real(x).index_put(tuple(torch.tensor(index)), torch.zeros(())))
    [full], [quick] = (audit(sines, 256, quick=quick).findings for quick in (False, True))
    assert (quick.record, quick.message, quick.worst) == (full.record, full.message, full.worst)
    assert quick.evidence.expected.shape == (256, 256)


def test_a_nan_in_a_row_outside_the_sample_is_still_found(audit):
    def step():
        x = torch.ones(256, 256)
        x[100, 7] = -1
        return x.log()

    [finding] = audit(step, quick=True).findings
    assert (finding.op, finding.worst.index) == ("log", (100, 7))


def test_a_wrong_gradient_of_a_large_product_is_found_and_so_are_its_repeats(audit, replace_kernel):
    def step():
        x, weight = torch.randn(256, 256), torch.randn(256, 256, requires_grad=True)
        for _ in range(3):
            torch.addmm(x, x.T, weight).backward(x)

    replace_kernel("mm", lambda real, *args: real(*args) * 1.01)
    [finding] = audit(step, quick=True).findings
    assert (finding.record, len(finding.repeats)) == ("addmm.0.backward", 2)
