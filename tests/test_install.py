"""The package as a user gets it: built, and installed far from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.manual, pytest.mark.timeout(600)]

ROOT = Path(__file__).parent.parent
PACKAGES = ("broker", "client", "hooks", "worker")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    copy = tmp_path_factory.mktemp("a checkout")
    for package in PACKAGES:
        shutil.copytree(ROOT / package, copy / package, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, source], check=True
    )
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """Runs a program of an environment that has the wheel, its dependencies and no framework."""
    folder = tmp_path_factory.mktemp("an environment")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/python", "-m", "pip", "install", "-q", wheel], check=True)

    def run(program, *words, cwd):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [folder / "bin" / program, *words]
        return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)

    return run


def test_the_wheel_holds_every_source_file(source, wheel):
    files = {path for package in PACKAGES for path in (source / package).rglob("*") if path.is_file()}
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == {f"opscope/{path.relative_to(source)}" for path in files}


def test_it_audits_beside_a_users_own_worker_and_client(installed, tmp_path):
    (tmp_path / "client.py").write_text("ERROR = 1.01\n")
    (tmp_path / "worker.py").write_text(
        "import numpy as np\n"
        "from client import ERROR\n"
        "from opscope.hooks import wrap_primitive\n"
        "exp = wrap_primitive(lambda x: np.exp(x) * np.float32(ERROR), 'exp', reference=np.exp)\n"
        "def step():\n"
        "    return exp(np.linspace(-1, 1, 64, dtype=np.float32))\n"
    )
    done = installed("opscope", "audit", "worker.py:step", "--json=r.json", "--html=r.html", cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    findings = json.loads((tmp_path / "r.json").read_text())["findings"]
    assert [(finding["op"], finding["kind"]) for finding in findings] == [("exp", "wrong")]
    assert "exp.0.forward" in (tmp_path / "r.html").read_text()


def test_a_client_without_pytorch_drives_a_worker_that_has_it(installed, shared_cluster, tmp_path):
    (tmp_path / "model.py").write_text(
        "import torch\n"
        "def step():\n"
        "    x = torch.full((2, 3), 1.5, dtype=torch.bfloat16, requires_grad=True)\n"
        "    x.square().sum().backward()\n"
        "    return x.grad\n"
    )
    (tmp_path / "drive.py").write_text(
        "import importlib.util, sys\n"
        "from opscope.client import Client\n"
        "assert importlib.util.find_spec('torch') is None\n"
        "with Client(sys.argv[1]) as client:\n"
        "    trace = client.capture('model.py:step', tensors=True)\n"
        "gradient = trace['square.0.backward'].grad_inputs[0].value\n"
        "print(type(trace.value).__name__, trace.value.dtype, gradient.astype(float).sum())\n"
    )
    done = installed("python", "drive.py", shared_cluster.address, cwd=tmp_path)
    assert done.stdout == "ndarray bfloat16 18.0\n", done.stderr
