import json
from pathlib import Path

import pytest

from opscope.hooks.auditing.results import Verdict

pytestmark = pytest.mark.numpy1


@pytest.fixture
def earlier(report_of, finding, tmp_path):
    report_of(finding()).save_json(tmp_path / "known.json")
    return tmp_path / "known.json"


@pytest.mark.parametrize(
    "edit",
    [
        {},
        {"record": "gelu.7.forward", "step": 2, "excess": 99.0},
        {"file": "/another/checkout/model.py"},
        {"line": 40, "source": ((40, "return F.gelu(x)"),)},
        {"source": ((27, "return F.gelu(hidden)"),)},
        {"module": "renamed.1"},
        {
            "module": "stem",
            "line": 5,
            "repeats": (Verdict("gelu.2.forward", "gelu", "forward", 0, "blocks.1", "model.py", 27),),
        },
    ],
)
def test_a_finding_stays_known_through_ordinary_edits(report_of, finding, earlier, edit):
    report = report_of(finding(**edit)).accept(earlier)
    assert (len(report.findings), report.new) == (1, [])
    assert "(known)" in str(report)
    assert "No new findings, 1 known" in str(report)


@pytest.mark.parametrize(
    "change",
    [
        {"kind": "nonfinite"},
        {"op": "silu"},
        {"phase": "backward"},
        {"file": "/project/other.py"},
        {"line": 30, "source": ((30, "gate = F.gelu(y)"),)},
    ],
)
def test_another_fault_is_new(report_of, finding, earlier, change):
    report = report_of(finding(**change)).accept(earlier)
    assert report.new == report.findings
    assert "1 accepted finding did not occur." in report.notes


def test_one_accepted_finding_excuses_only_the_likest(report_of, finding, earlier, tmp_path):
    twin = finding(module="head", line=80, source=((80, "return F.gelu(x)"),))
    report = report_of(twin, finding()).accept(earlier)
    assert report.new == [twin]
    report.save_json(tmp_path / "now.json")
    assert [each["known"] for each in json.loads((tmp_path / "now.json").read_text())["findings"]] == [
        False,
        True,
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_saved_again_by_an_editor_is_read(report_of, finding, earlier, encoding):
    earlier.write_text(earlier.read_text(), encoding=encoding, newline="\r\n")
    assert report_of(finding()).accept(earlier).new == []


def test_a_report_of_version_1_is_read(report_of, finding):
    assert report_of(finding()).accept(Path(__file__).parents[2] / "fixtures/report-v1.json").new == []


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "is not JSON"),
        ("<!doctype html>", "is not JSON"),
        pytest.param("[" * 100_000, "is not JSON", id="deep"),
        ("[]", "does not list findings"),
        ('{"cases": []}', "does not list findings"),
        ('{"findings": [{"op": []}]}', "does not list findings"),
        ('{"version": 9, "findings": []}', "version 9"),
    ],
)
def test_a_file_that_is_no_report_is_refused(report_of, earlier, content, complaint):
    earlier.write_text(content)
    with pytest.raises(ValueError, match=f"known.json.*{complaint}"):
        report_of().accept(earlier)
