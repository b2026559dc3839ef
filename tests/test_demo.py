import json
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.manual
def test_the_demo_finds_the_bug_and_writes_its_report(tmp_path):
    folder = tmp_path / "demo output"
    done = subprocess.run([ROOT / "scripts/demo.sh", folder], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "scaled_dot_product_attention.0.backward" in done.stdout
    first = json.loads((folder / "audit.json").read_text())["findings"][0]
    assert first["kind"] == "lossy"
    assert first["code"].startswith("positions = torch.arange")
    assert first["message"] in (folder / "audit.html").read_text()
