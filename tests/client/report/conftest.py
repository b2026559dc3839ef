"""Reports made up by hand, so that each test says just what is in its own."""

import pytest

from opscope.client import Report
from opscope.hooks.auditing.results import Finding, Outcome, Verdict, Worst


@pytest.fixture
def finding():
    def make(**changes):
        usual = {
            "record": "gelu.1.forward",
            "op": "gelu",
            "phase": "forward",
            "step": 0,
            "module": "blocks.1",
            "file": "/project/model.py",
            "line": 27,
            "kind": "wrong",
            "message": "It is far from the replay.",
            "inputs": (((2, 8), "float32"),),
            "outputs": (((2, 8), "float32"),),
            "worst": Worst("output", 0, (1, 3), 1.0000002, 1.0000001, 1e-8),
            "excess": 1234.5,
            "source": ((26, "    def forward(self, x):"), (27, "        return F.gelu(x)")),
        }
        return Finding(**{**usual, **changes})

    return make


@pytest.fixture
def report_of():
    """A report of `findings` among `fine` other records, a hundred to a module."""

    def make(*findings, fine=3, unchecked=(), notes=(), stopped=None, last_op=""):
        verdicts = [
            Verdict(f"add.{n}.forward", "add", "forward", 0, f"blocks.{n // 100}", "model.py", 9, n % 7 / 10)
            for n in range(fine)
        ]
        verdicts += [Verdict(each.record, each.op, "forward", 0, "", "", 0) for each in unchecked]
        verdicts += [
            Verdict(f.record, f.op, f.phase, f.step, f.module, f.file, f.line, 50.0) for f in findings
        ]
        outcome = Outcome(
            list(findings), verdicts, list(unchecked), list(notes), device="cpu:0", last_op=last_op
        )
        return Report(outcome, stopped=stopped)

    return make
