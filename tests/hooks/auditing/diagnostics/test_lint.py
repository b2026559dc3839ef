import json
import re
from pathlib import Path

import torch

from opscope.client import audit
from opscope.hooks.auditing.diagnostics.latent_loss import RULES
from opscope.hooks.auditing.diagnostics.precision_loss import FLOAT_RULES, INTEGER_RULES


def test_the_manual_lists_every_rule_by_its_id():
    manual = (Path(__file__).parents[4] / "docs" / "judging.md").read_text()
    section = manual.partition("## `lossy`")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `([\w-]+)` ", section, re.MULTILINE) == [*FLOAT_RULES, *INTEGER_RULES, *RULES]


def test_a_lossy_finding_names_its_rule(tmp_path):
    with audit() as report:
        torch.arange(1000).bfloat16()
    report.save_json(tmp_path / "report.json")
    [finding] = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert finding["rule"] == report.findings[0].rule == "integers-merge"
    assert "integers-merge" in str(report)
