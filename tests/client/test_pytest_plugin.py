"""The plugin, in runs of pytest of their own."""

import os
import subprocess
import sys

import psutil
import pytest

AUDITS = """
import numpy as np
import pytest
from opscope.hooks import wrap_primitive

def right(x):
    return wrap_primitive(np.tanh, "kernel", reference=np.tanh)(x)

def wrong(x):
    return wrap_primitive(np.sin, "kernel", reference=np.tanh)(x)

def test_right(assert_audits_clean):
    assert assert_audits_clean(right, args=(np.linspace(0, 2, 9),)).checked == 1

def partly(x):
    return wrap_primitive(lambda y: y + 1, "opaque")(right(x))

def test_incomplete_warns(assert_audits_clean):
    with pytest.warns(RuntimeWarning, match="1 record not judged"):
        assert_audits_clean(partly, args=(np.ones(3),))
    with pytest.raises(AssertionError, match="incomplete"):
        assert_audits_clean(partly, args=(np.ones(3),), strict=True)

def test_wrong(assert_audits_clean):
    assert_audits_clean(wrong, args=(np.linspace(0, 2, 9),))
"""


@pytest.fixture
def run_pytest(tmp_path):
    def run(tests, *flags):
        (tmp_path / "test_user.py").write_text(tests)
        command = [sys.executable, "-m", "pytest", "-q", "--basetemp", tmp_path / "temp", *flags]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        return done.stdout

    return run


def test_a_run_that_does_not_use_it_imports_nothing_more(run_pytest):
    tests = """
import sys
def test():
    ours = {name for name in sys.modules if name.startswith(("opscope.", "zmq", "numpy", "rich"))}
    assert ours == {"opscope.client", "opscope.client.pytest_plugin"}
"""
    assert "1 passed" in run_pytest(tests)


@pytest.mark.slow
def test_an_audit_with_a_finding_fails_with_its_text(run_pytest, shared_cluster):
    printed = run_pytest(AUDITS, f"--opscope-address={shared_cluster.address}", "--opscope-device=cpu:1")
    assert "1 failed, 2 passed" in printed
    assert "kernel.0.forward" in printed
    assert "is outside its allowance" in printed
    assert "on cpu:1" in printed


def test_a_wrong_address_is_one_clear_message(run_pytest):
    printed = run_pytest("def test(opscope): pass", "--opscope-address=nowhere.json")
    assert "opscope: there is no connection file 'nowhere.json'" in printed
    assert "raise " not in printed


def test_the_processes_of_xdist_share_one_cluster_which_outlives_the_one_that_started_it(
    run_pytest, tmp_path
):
    (tmp_path / "init.py").write_text("import os; os.environ['BACK_END'] = 'loaded'")
    tests = """
import os, pathlib, time

def use(opscope, name):
    assert opscope.run("os.getenv", "BACK_END") == "loaded"
    pathlib.Path(name).write_text(str(opscope.options(device="cpu:0").run("os.getpid")))

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)

def test_first(opscope):
    use(opscope, "first")
    wait_for("second")

def test_second(request):
    wait_for("first")
    opscope = request.getfixturevalue("opscope")
    use(opscope, "second")
    wait_for("finished")
    time.sleep(0.3)  # Time for a cluster to be stopped too early.
    use(opscope, "third")
"""
    (tmp_path / "conftest.py").write_text("def pytest_unconfigure(): open('finished', 'w').close()")
    assert "2 passed" in run_pytest(tests, "-n", "2", "--opscope-init=init.py", "--timeout=100")
    (pid,) = {int((tmp_path / name).read_text()) for name in ("first", "second", "third")}
    assert not psutil.pid_exists(pid)
