"""Faults of PyTorch's own compiler, through the installed command, down to the repro."""

import json
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.mark.parametrize(
    ("name", "phase", "stages", "remedy"),
    [
        ("lowering", "forward", {"inductor"}, "torch.compiler.disable"),
        ("overhanging_window", "backward", {"decomposition", "inductor"}, "torch.compiler.disable"),
        ("aliased_window", "forward", {"aot_autograd"}, "torch.compiler.disable"),
        ("cached_float", "forward", {"cache"}, "enable_autograd_cache = False"),
        ("redrawn_mask", "backward", {"partitioner", "inductor"}, "activation_memory_budget = 1.0"),
    ],
)
def test_a_miscompile_gets_its_lines_stage_remedy_and_repro(
    client, cli, programs, tmp_path, name, phase, stages, remedy
):
    program = programs / "miscompiled.py"
    done = cli(
        *("audit", f"{program}:{name}", "--devices", "cpu:0", "--json", "report.json", "--repro", "repro"),
        OPSCOPE_SEARCH_SECONDS="1000",
    )
    if done.returncode == 0 and not client.options(fresh=True).run(f"{program}:shows", name):
        pytest.skip("this PyTorch compiles it correctly")
    assert done.returncode == 1, done.stderr
    [finding] = json.loads((tmp_path / "report.json").read_text())["findings"]
    [line] = [n for n, text in enumerate(program.read_text().splitlines(), 1) if text.endswith(f"# {name}")]
    assert (finding["kind"], finding["phase"], finding["line"]) == ("wrong", phase, line), done.stdout
    assert line in finding["lines"] and len(finding["lines"]) <= 2
    assert finding["stage"] in stages and any(remedy in each for each in finding["remedies"]), done.stdout
    assert bool(finding["kernels"]) == (name != "aliased_window")

    [script] = (tmp_path / "repro").glob("*.py")
    assert "import opscope" not in script.read_text() and "from opscope" not in script.read_text()
    repro = subprocess.run([sys.executable, script], capture_output=True, text=True)
    # The bent lowering is the program's own, so a script without it shows that the fault is gone.
    assert repro.returncode == (name != "lowering"), repro.stdout + repro.stderr
