"""What an audit does with and without `explain`. tests/worker/explanation has many more faults."""

import pytest
import torch


@pytest.fixture
def tanh_of_a_transpose(replace_kernel):
    replace_kernel("tanh", lambda real, x: real(x) * (1 if x.is_contiguous() else 2))
    return lambda: torch.randn(5, 7).t().tanh()


def test_a_wrong_finding_says_that_it_can_be_explained(audit, tanh_of_a_transpose):
    report = audit(tanh_of_a_transpose)
    assert report.findings[0].explanation is None and "--explain" in repr(report)


@pytest.mark.parametrize("quick", [False, True])
def test_an_explanation_is_printed_and_its_repro_holds_its_values(
    audit, tanh_of_a_transpose, tmp_path, quick
):
    report = audit(tanh_of_a_transpose, explain=True, quick=quick)
    assert report.findings[0].explanation.goes_away_when == ("input 0 is contiguous",)
    assert "gone if  the input is contiguous" in repr(report) and "--explain" not in repr(report)
    [script] = report.save_repros(tmp_path)
    assert [*tmp_path.iterdir()] == [script] and "([1.0, 1.0, 1.0, 1.0], 'float32'" in script.read_text()


def test_when_the_time_is_up_the_finding_stands_and_nothing_is_claimed(
    audit, tanh_of_a_transpose, monkeypatch
):
    monkeypatch.setenv("OPSCOPE_EXPLAIN_SECONDS", "0.000001")
    explanation = audit(tanh_of_a_transpose, explain=True).findings[0].explanation
    assert (explanation.smallest_shapes, explanation.goes_away_when) == (((7, 5),), ())
    assert "Time ran out" in explanation.notes[0]


@pytest.mark.parametrize("seconds", ["soon", "0", "-1", "1e400"])
def test_a_budget_that_is_no_time_is_refused_before_the_run(audit, monkeypatch, seconds):
    monkeypatch.setenv("OPSCOPE_EXPLAIN_SECONDS", seconds)
    with pytest.raises(ValueError, match="OPSCOPE_EXPLAIN_SECONDS"):
        audit(lambda: 1 / 0, explain=True)
