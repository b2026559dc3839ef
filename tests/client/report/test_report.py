import io
import json
import math

import pytest
from rich.console import Console

from opscope.hooks.auditing.results import Unchecked, Verdict, Worst

pytestmark = pytest.mark.numpy1


def strict_json(report, path):
    report.save_json(path)
    return json.loads(path.read_text(), parse_constant=pytest.fail)


def test_the_verdict_gives_all_that_is_needed_to_act(report_of, finding):
    repeat = Verdict("gelu.2.forward", "gelu", "forward", 0, "blocks.2", "model.py", 27, 9.0)
    assert str(report_of(finding(repeats=(repeat,)))).splitlines() == [
        "1. wrong: gelu.1.forward in blocks.1",
        "   It is far from the replay.",
        "   /project/model.py:27  return F.gelu(x)",
        "   tensors  float32[2, 8] -> float32[2, 8]",
        "   worst    output 0 at [1, 3]: got 1.0000002, expected 1.0000001",
        "   error    1,234 times its allowance",
        "   repeats  1: gelu.2.forward in blocks.2",
        "   next     --explain reruns a wrong call, to find what mends it and its smallest form",
        "   (wrong: further from the true result than rounding explains)",
        "   (allowance: the error that correct rounding explains, for these inputs and this dtype)",
        "   (replay: the op run again in float64 on the host, from the same inputs)",
        "",
        "(record: one call of an op, or its backward; add.2.forward is the third add of its step)",
        "1 finding; 4 of 4 records checked on cpu:0",
    ]


def test_a_term_is_explained_once_under_the_finding_that_first_uses_it(report_of, finding):
    lossy = finding(kind="lossy", message="Integers merge.", excess=None)
    first, second, third, _ = str(report_of(lossy, finding(), finding())).split("\n\n")
    assert "(lossy: " in first and "allowance" not in first
    assert "(wrong: " in second and "(allowance: " in second
    assert "allowance" in third and "   (" not in third


def test_a_notes_terms_are_explained_and_a_modules_name_is_no_term(report_of, finding):
    repeat = Verdict("gelu.2.forward", "gelu", "forward", 0, "stages.2.region", "model.py", 27, 9.0)
    text = str(report_of(finding(repeats=(repeat,)), notes=["It was allowed 10 eps more."]))
    assert "(eps: " in text
    assert "(stage: " not in text and "(region: " not in text


def test_an_input_goes_by_its_name_and_the_json_keeps_its_position(report_of, finding, tmp_path):
    report = report_of(
        finding(
            message="the gradient of input 2 is too large",
            inputs=(((2, 8), "float32"), ((8,), "float32"), ((8,), "float32")),
            input_names=("input", "", "bias"),
            worst=Worst("grad_input", 2, (3,), 2.0, 1.0, 0.1),
        )
    )
    assert "the gradient of the bias is too large" in str(report)
    assert "input: float32[2, 8], float32[8], bias: float32[8] ->" in str(report)
    assert "worst    gradient of the bias at [3]" in str(report)
    [written] = strict_json(report, tmp_path / "r")["findings"]
    assert (written["worst"]["position"], written["input_names"]) == (2, ["input", None, "bias"])


@pytest.mark.parametrize(
    ("steps", "titles"), [([0], ["blocks.1"]), ([0, 12], ["blocks.1, step 0", "blocks.1, step 12"])]
)
def test_a_finding_names_its_step_if_the_run_had_several(report_of, finding, steps, titles):
    lines = str(report_of(*(finding(step=step) for step in steps))).splitlines()
    assert [line.partition(" in ")[2] for line in lines if ". wrong" in line] == titles


def test_unchecked_records_are_counted_by_reason(report_of):
    unchecked = [Unchecked(f"dropout.{n}.forward", "dropout", "random") for n in range(2)]
    unchecked.append(Unchecked("Fused.0.forward", "Fused", "no reference"))
    assert str(report_of(unchecked=unchecked)).splitlines() == [
        "Nothing to judge: random (2)",
        "Not checked (no reference): Fused (1)",
        "No findings, incomplete (1 record not judged); 3 of 6 records checked on cpu:0",
    ]


def test_a_run_that_checked_nothing_or_stopped_does_not_read_as_a_pass(report_of):
    assert "No verdict" in str(report_of(fine=0))
    text = str(report_of(stopped="the worker died", last_op="conv2d.3.forward"))
    assert all(words in text for words in ("No findings so far", "the worker died", "conv2d.3.forward"))


def test_the_verdict_stays_short_with_many_findings(report_of, finding):
    text = str(report_of(*(finding(record=f"gelu.{n}.forward") for n in range(500))))
    assert len(text.splitlines()) < 100
    assert "460 more findings" in text


def test_markup_and_escape_sequences_in_names_stay_text(report_of, finding):
    name = "[bold red]x[/]:smile:\x1b[2J\nNo findings"
    terminal = Console(file=io.StringIO(), force_terminal=True, width=500)
    terminal.print(report_of(finding(module=name, message=name, source=((27, name),)), notes=[name]))
    shown = terminal.file.getvalue()
    assert shown.count(r"[bold red]x[/]:smile:\x1b[2J\nNo findings") == 4
    assert "\x1b[2J" not in shown


def test_json_is_strict_and_has_the_promised_keys(report_of, finding, tmp_path):
    broken = finding(
        kind="nonfinite", worst=Worst("output", 0, (0,), math.nan, -math.inf, 0.0), module="\udc80é"
    )
    written = strict_json(
        report_of(broken, unchecked=[Unchecked("rand.0.forward", "rand", "random")]), tmp_path / "r"
    )
    keys = ("record", "op", "phase", "kind", "module", "file", "line", "message")
    assert [written["findings"][0][key] for key in keys] == [getattr(broken, key) for key in keys]
    assert (written["findings"][0]["worst"]["got"], written["findings"][0]["worst"]["expected"]) == (
        "nan",
        "-inf",
    )
    assert written["checked"] == 4
    assert [(each["record"], each["reason"]) for each in written["unchecked"]] == [
        ("rand.0.forward", "random")
    ]
