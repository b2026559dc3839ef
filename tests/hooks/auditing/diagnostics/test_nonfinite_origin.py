import pytest
import torch

from opscope.client import audit

T = torch.tensor


@pytest.mark.parametrize(
    ("compute", "words"),
    [
        (lambda: T([1.0, 1000]).exp(), "overflows float32 (up to 3.40282e+38) to inf, where input 0 is 1000"),
        (lambda: T([2.0]) / T([1.0, 0]), "becomes inf, where input 0 is 2 and input 1 is 0"),
        (lambda: T([2.0]) / T(False), "becomes inf, where input 0 is 2"),
        (lambda: T([300.0]).half().square(), "(up to 65504) with 90000, where input 0 is 300"),
        (
            lambda: T([2.0, 3]).half() @ T([1.0, 4e4]).half(),
            "with 120002, where input 1 reaches 40000 in size",
        ),
    ],
)
def test_a_finding_says_what_overflowed_and_from_which_input(compute, words):
    with audit() as report:
        compute()
    [finding] = report.findings
    assert words in finding.message
    assert "expected inf" not in str(report)
