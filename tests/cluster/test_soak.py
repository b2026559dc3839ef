import subprocess
import sys
from pathlib import Path

import pytest

SOAK = Path(__file__).parents[2] / "scripts" / "bench" / "soak.py"


@pytest.mark.cluster
@pytest.mark.timeout(560)
def test_a_short_soak_keeps_every_promise():
    flags = ["--requests=6000", "--worker-kills=10", "--broker-kills=2", "--seconds=500"]
    done = subprocess.run([sys.executable, SOAK, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
