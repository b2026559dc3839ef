import contextlib
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from opscope.client import LocalCluster
from opscope.client.cli.main import main

MODEL = """
import os
import numpy as np
from opscope.hooks import wrap_primitive

root = wrap_primitive(lambda x: np.sqrt(x) * 1.01, "Root")
twice = wrap_primitive(lambda x: x + x, "Twice", reference=lambda x: 2 * x)

def plain_root(x):
    return np.sqrt(x)

def step():
    print("[red]from the model")
    return twice(root(np.arange(1, 9, dtype=np.float32)))

def raises():
    step()
    raise KeyError("no such batch")

def idle():
    pass

def threaded():
    import threading
    threading.Thread(target=idle).start()
    plain()
    step()

def plain():
    wrap_primitive(np.exp)(np.ones(3))

def dies(x):
    os.kill(os.getpid(), 9)
"""
REFERENCE = ("--reference", "Root=model.py:plain_root")


@pytest.fixture
def audit(shared_cluster, tmp_path, monkeypatch, capsys):
    """Runs the command in this process, and gives its status, stdout and stderr."""
    (tmp_path / "model.py").write_text(MODEL)
    monkeypatch.chdir(tmp_path)
    return lambda *words: (main(["audit", "--address", shared_cluster.address, *words]), *capsys.readouterr())


def test_a_finding_exits_with_1_until_it_is_accepted(audit, tmp_path):
    status, out, err = audit("model.py:step", *REFERENCE, "--json", "new/r.json", "--html", "new/r.html")
    assert (status, err) == (1, "")
    assert out.startswith("[red]from the model\n1. wrong: Root.0.forward\n")
    assert "model.py:14  return twice(root(" in out
    assert "Root.0.forward" in (tmp_path / "new/r.html").read_text()

    status, out, _ = audit("model.py:step", *REFERENCE, "--accept", "new/r.json", "--json", "new/r.json")
    assert (status, "No new findings, 1 known" in out) == (0, True)
    assert json.loads((tmp_path / "new/r.json").read_text())["findings"][0]["known"]


def test_an_op_without_a_reference_is_listed_in_the_verdict(audit):
    status, out, _ = audit("model.py:step", "--json", "r.json", "--html", "r.html")
    assert status == 0
    assert "Not checked (custom op with no reference): Root (1). Name a plain version with --reference" in out
    assert out.splitlines()[-1].startswith("No findings, incomplete (1 record not judged); 1 of 2 records")
    assert json.loads(Path("r.json").read_text())["complete"] is False
    assert "<h1>No findings, incomplete" in Path("r.html").read_text()


def test_strict_fails_only_an_incomplete_report_with_no_finding(audit):
    assert audit("model.py:threaded", "--strict", "--ops", "exp")[0] == 2
    assert audit("model.py:plain", "--strict")[0] == 0
    assert audit("model.py:threaded", "--strict", *REFERENCE)[0] == 1


def test_a_dead_reference_process_is_never_a_pass(audit):
    dying = ("--reference", "Root=model.py:dies")
    status, out, _ = audit("model.py:step", *dying)
    assert (status, "incomplete (1 record lost)" in out.splitlines()[-1]) == (3, True)
    assert audit("model.py:step", *dying, "--ops", "Root")[0] == 3


def test_a_package_runs_as_under_python_m(audit, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/__init__.py").touch()
    (tmp_path / "project/net.py").write_text(MODEL)
    (tmp_path / "project/__main__.py").write_text(
        "import sys\nfrom .net import step\nprint(__name__, sys.argv[0][-19:], sys.argv[1:])\nstep()"
    )
    status, out, _ = audit("-m", "project", "--reference", "Root=project.net:plain_root", "--", "--lr", "3")
    assert (status, out.splitlines()[0]) == (1, "__main__ project/__main__.py ['--lr', '3']")
    assert "project/net.py:" in out
    status, _, err = audit("-m", "project.missing")
    assert (status, "No module named project.missing" in err) == (2, True)


@pytest.mark.slow
def test_a_repro_runs_the_init_file_of_a_standing_cluster(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "back_end.py").touch()
    monkeypatch.chdir(tmp_path)
    with LocalCluster("cpu:0", "inproc", "back_end.py") as cluster:
        main(["audit", "model.py:step", *REFERENCE, "--repro", "out", "--address", cluster.address])
    [script] = tmp_path.glob("out/*.py")
    assert f"BACK_END = '{tmp_path}/back_end.py'" in script.read_text()


def test_filters_reach_the_audit(audit):
    status, out, _ = audit("model.py:step", *REFERENCE, "--ops", "Twice")
    assert (status, "1 of 1 record checked" in out) == (0, True)


def test_findings_so_far_are_delivered_when_the_target_raises(audit, tmp_path):
    status, out, err = audit("model.py:raises", *REFERENCE, "--json", "r.json")
    assert status == 2
    assert "1 finding so far" in out
    assert "no such batch" in err
    written = json.loads((tmp_path / "r.json").read_text())
    assert [finding["op"] for finding in written["findings"]] == ["Root"]
    assert "KeyError" in written["stopped"]
    assert "Twice.0.forward" in written["last_op"]


def test_a_run_that_checks_nothing_is_an_error(audit):
    status, out, err = audit("model.py:idle")
    assert status == 2
    assert "No findings" not in out
    assert err.startswith("opscope: ")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--accept", "missing.json"], "missing.json: No such file"),
        (["--accept", "model.py"], "model.py is not JSON"),
        (["--json", "."], "is a folder"),
        (["--json", "model.py"], "would overwrite it"),
        (["--json", "r", "--html", "r"], "named twice"),
        (["--html", "model.py/r.html"], "model.py"),
        (["--repro", "model.py"], "--repro takes a folder"),
    ],
)
def test_a_wrong_path_is_refused_before_the_run(audit, tmp_path, words, complaint):
    status, out, err = audit("model.py:step", *words)
    assert (status, out) == (2, "")
    assert complaint in err
    assert (tmp_path / "model.py").read_text() == MODEL


def test_progress_shows_on_a_terminal_while_piped_output_stays_plain(shared_cluster, tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    screen, terminal = pty.openpty()
    command = [Path(sys.executable).with_name("opscope"), "audit", "model.py:step", *REFERENCE]
    environment = {**os.environ, "TERM": "xterm", "OPSCOPE_ADDRESS": shared_cluster.address}
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, stderr=terminal
    ) as run:
        os.close(terminal)
        shown = b""
        # A terminal that is not read blocks its writer within seconds. Its end is an error.
        with open(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):
            while more := file.read(4096):
                shown += more
        piped = run.stdout.read()
    assert b"auditing" in shown
    assert piped.startswith(b"[red]from the model\n1. wrong")
    assert b"\x1b" not in piped
