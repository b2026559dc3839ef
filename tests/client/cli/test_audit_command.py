import contextlib
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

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
"""
REFERENCE = ("--reference", "Root=model.py:plain_root")


@pytest.fixture
def audit(shared_cluster, tmp_path, monkeypatch, capsys):
    """Runs the command in this process, and gives its status, stdout and stderr."""
    (tmp_path / "model.py").write_text(MODEL)
    monkeypatch.chdir(tmp_path)
    return lambda *words: (main(["audit", *words, "--address", shared_cluster.address]), *capsys.readouterr())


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
    status, out, _ = audit("model.py:step")
    assert status == 0
    assert "Not checked (custom op with no reference): Root (1)" in out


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
