"""Every kernel here is PyTorch's own. Each program either has one marked culprit, or must audit clean."""

import ast
import re
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parents[2] / "programs"
ABOUT_CPU_KERNELS = ("sums_narrowly", "grid_misses_its_pixels", "noise_schedule_is_cast")


@pytest.fixture(scope="module")
def device(each_device):
    return each_device


def cases(file):
    """Each function without parameters, with the findings that its lines are marked with."""
    text = (PROGRAMS / file).read_text()
    marks = [
        (*found.groups(), number)
        for number, line in enumerate(text.splitlines(), 1)
        if (found := re.search(r"# (\w+) (forward|backward)$", line))
    ]
    for node in ast.parse(text).body:
        if isinstance(node, ast.FunctionDef) and node.name not in ("weights", "network"):
            wanted = [mark for mark in marks if node.lineno <= mark[2] <= node.end_lineno]
            yield pytest.param(f"{PROGRAMS / file}:{node.name}", wanted, id=node.name)


@pytest.mark.parametrize(("target", "wanted"), list(cases("numerical_bugs.py")))
def test_the_culprit_is_named_and_no_victim(audit, device, target, wanted):
    if device == "cuda" and target.endswith(ABOUT_CPU_KERNELS):
        pytest.skip("CUDA's kernel for this op is another")
    [finding] = audit(target).findings
    assert [(finding.kind, finding.phase, finding.line)] == wanted
    assert finding.evidence.expected.shape in [shape for shape, _ in finding.outputs]


@pytest.mark.parametrize(("target", "wanted"), list(cases("sound_programs.py")))
def test_what_only_looks_like_a_bug_is_no_finding(audit, target, wanted):
    report = audit(target)
    assert report.findings == wanted == []
    assert "the reference failed" not in {unchecked.reason for unchecked in report.unchecked}


def test_autocast_and_a_scalers_overflows_are_notes(audit):
    autocast, scaler = audit(f"{PROGRAMS}/sound_programs.py:scaler_finds_its_scale").notes
    assert "Autocast to float16" in autocast
    assert "gradient scaler" in scaler
