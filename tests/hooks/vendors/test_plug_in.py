"""The manual's plug-in, laid out as pip would install it, on the toy device."""

import os
import re
from pathlib import Path

import pytest

MANUAL = Path(__file__).parents[3] / "docs/devices.md"
PROGRAM = """
import torch

# The deviation that the plug-in declares.
kernels = torch.library.Library("aten", "IMPL")
kernels.impl("tanh", lambda x: (x.cpu().tanh() * 1.0001).to(x.device), "PrivateUse1")

@torch.library.custom_op("toy::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return x * x * 1.01

def step(device):
    x = torch.linspace(-2, 2, 64).reshape(8, 8).to(device)
    square(torch.tanh(x) @ x).cpu()
"""


@pytest.fixture
def site(tmp_path):
    folder, manual = tmp_path / "site", MANUAL.read_text()
    metadata = folder / "opscope_toy-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: opscope-toy\nVersion: 1.0\n")
    group, name, value = re.search(r'entry-points\."(.*)"\]\n(\w+) = "(.*)"', manual).groups()
    (metadata / "entry_points.txt").write_text(
        f"[{group}]\n{name} = {value}\nbroken = no_such_module:VENDOR\n"
    )
    for file, source in re.findall(r"^```py\n# (\w+\.py)[^\n]*\n(.*?)^```", manual, re.MULTILINE | re.DOTALL):
        (folder / file).write_text(source)
    return folder


@pytest.mark.slow
def test_a_plug_in_gives_discovery_back_end_precision_deviations_and_references(cli, site, devices, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    path = os.pathsep.join([str(site), str(devices)])
    done = cli("audit", "program.py:step", PYTHONPATH=path, TOY_VISIBLE_DEVICES="1")
    said = " ".join(done.stdout.split())
    assert re.findall(r"\d\. (\w+): (\w+)", said) == [("wrong", "square")], done.stderr
    assert "Float32 matmuls were allowed TF32" in said
    assert "tanh comes from a table of 4,096 values" in said
    assert "checked on toy:1" in said
    assert "the plug-in broken (no_such_module:VENDOR) is left out" in done.stderr
