"""What becomes of a user's files when a write fails, a run fails or a signal arrives."""

import errno
import itertools
import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from opscope.client.cli.main import main
from opscope.hooks import Trace

MODEL = """
import os, time
import numpy as np
from opscope.hooks import wrap_primitive

def rough(x):
    return np.tanh(x) * 1.1

def kernel(x):
    return rough(x)

kernel.__module__, kernel.__qualname__ = "numpy", "tanh"

def step():
    for _ in range(3):
        wrap_primitive(kernel, "tanh")(np.linspace(0, 1, 8, dtype="f4"))

def raises():
    step()
    raise KeyError("batch")

def stalls(*_):
    step()
    time.sleep(0.2)
    open("stalled", "w").close()
    time.sleep(100)
"""
HEADER = "testcase_name,api_name,tensor_view_shapes,tensor_dtypes,golden_api\n"
RESULTS = "--json out/r.json --csv out/r.csv --junit out/r.xml"
COMMANDS = {
    "audit": "audit model.py:step --json out/r.json --html out/r.html --repro out",
    "compare": "compare a.opscope a.opscope --json out/r.json --html out/r.html",
    "capture": "capture model.py:step -o out/r.opscope",
    "measure": "measure model.py:step --repeats 2 --json out/r.json",
    "test": f"test cases.csv {RESULTS} --repro out",
}


def row(name, function="numpy.tanh"):
    golden = "" if function == "numpy.tanh" else "numpy.tanh"
    return f'{name},{function},"((8,),)",fp32,{golden}\n'


@pytest.fixture
def run(shared_cluster, tmp_path, monkeypatch, capsys):
    """Runs a command in this process, and gives its status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPSCOPE_ADDRESS", shared_cluster.address)
    Path("out").mkdir()
    Path("model.py").write_text(MODEL)
    Path("cases.csv").write_text(HEADER + row("right") + row("wrong", "model.rough"))
    return lambda command: (main(command.split()), "".join(capsys.readouterr()))


def contents():
    return {path.name: path.read_bytes() for path in Path("out").iterdir()}


def fail_write(patch, number):
    """Makes call `number` of those that create, write, sync or rename a file in `out` find the disk full."""
    calls, failed = itertools.count(), []

    def failing(real):
        def call(file, *args):
            name = os.readlink(f"/proc/self/fd/{file}") if isinstance(file, int) else os.path.abspath(file)
            writes = real is not os_open or args[0] & os.O_CREAT
            if writes and Path(name).parent == Path.cwd() / "out" and next(calls) == number:
                failed.append(name)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return real(file, *args)

        return call

    os_open = os.open
    for name in ("open", "write", "pwrite", "fsync", "replace"):
        patch.setattr(os, name, failing(getattr(os, name)))
    return failed


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_each_write_fails_in_turn_and_every_file_is_the_old_one_or_a_whole_new_one(run, command):
    run("capture model.py:step -o a.opscope")
    usual, _ = run(COMMANDS[command])
    whole = contents()
    for number in itertools.count():
        for path in Path("out").iterdir():
            path.write_bytes(b"old") if path.name in whole else path.unlink()
        with pytest.MonkeyPatch.context() as patch:
            failed = fail_write(patch, number)
            status, printed = run(COMMANDS[command])
        if not failed:
            break
        now = contents()
        assert set(now) - set(whole) <= {"r.partial.opscope"}
        old = {name for name in whole if now[name] == b"old"}
        for name in whole.keys() - old:
            assert_whole(Path("out", name), whole[name])
        if old or status != usual:  # Neither, where a file of results has had a second chance at the end.
            assert status == 2 and "No space left" in printed and "out/r" in printed
        if len(old) < len(whole):  # Else it was refused before the run.
            assert len(old) <= 1 or all(name.startswith("repro") for name in old)
    assert (number >= 3, status) == (True, usual)


def assert_whole(path, usual):
    if path.suffix == ".json":
        assert json.loads(path.read_text()).keys() == json.loads(usual).keys()
    elif path.suffix == ".xml":
        assert len(ElementTree.parse(path).findall(".//properties")) == 2
    elif path.suffix == ".csv":
        assert path.read_text().count(",cases.csv,") == 2
    elif path.suffix == ".opscope":
        assert (len(Trace.load(path)), Trace.load(path).cut) == (3, False)
    else:
        assert len(path.read_bytes()) == len(usual)


def test_a_run_that_fails_replaces_no_baseline_and_no_trace(run):
    run("audit model.py:step --json out/base.json --html out/r.html")
    run("capture model.py:step -o out/r.opscope")
    run(f"test cases.csv {RESULTS}")
    Path("broken.py").write_text("import no_such_module")
    before = contents()
    for command in (
        "audit model.py:stpe --json out/base.json --html out/r.html",
        "capture broken.py -o out/r.opscope",
        "capture model.py:step --ops nothing -o out/r.opscope",
        f"test cases.csv {RESULTS} --device npu",
    ):
        assert (run(command)[0], contents()) == (2, before), command

    assert "out/r.partial.opscope" in run("capture model.py:raises -o out/r.opscope")[1]
    assert (
        "out/base.partial.json" in run("audit model.py:raises --accept out/base.json --json out/base.json")[1]
    )
    assert contents().items() >= before.items()
    assert len(Trace.load("out/r.partial.opscope")) == 3
    assert json.loads(Path("out/base.partial.json").read_text())["findings"][0]["known"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "stop", "said"),
    [
        ("audit model.py:stalls --json out/r.json", signal.SIGINT, "1 finding so far, incomplete"),
        ("capture model.py:stalls -o out/r.opscope", signal.SIGTERM, "3 records so far are in out/r.opscope"),
        (
            "test cases.csv --json out/r.json --device cpu:0",
            signal.SIGTERM,
            "Stopped early: 0 passed, 1 failed",
        ),
    ],
)
def test_a_signal_keeps_what_was_found(run, until, command, stop, said):
    Path("cases.csv").write_text(HEADER + row("wrong", "model.rough") + row("stalls", "model.stalls"))
    words = [sys.executable, "-m", "opscope.client", *command.split()]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        until(Path("stalled").exists, 90)
        process.send_signal(stop)
        assert said in process.communicate()[0]
    assert process.returncode == 128 + stop
    [written] = contents().values()
    assert b"model.rough" in written or b"model.py" in written


def test_an_interrupted_comparison_keeps_what_was_found(run, monkeypatch):
    run("capture model.py:step -o a.opscope --tensors")
    Path("model.py").write_text(MODEL.replace("1.1", "1.25"))
    run("capture model.py:step -o b.opscope --tensors")
    monkeypatch.setattr("rich.progress.Progress.update", lambda *_, **__: signal.raise_signal(signal.SIGINT))
    status, printed = run("compare a.opscope b.opscope --json out/r.json")
    assert (status, "1 finding so far" in printed) == (130, True)
    assert json.loads(Path("out/r.json").read_text())["stopped"] == "interrupted"


def test_results_can_be_resumed_after_the_disk_has_filled(run):
    Path("cases.csv").write_text(HEADER + "".join(row(f"case {number}") for number in range(12)))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2048, limits[1]))
    try:
        status, printed = run("test cases.csv --json out/r.json --csv out/r.csv")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, "could not write out/r.json: File too large" in printed) == (2, True)
    assert len(Path("out/r.csv").read_text().splitlines()) == 13
    kept = len(json.loads(Path("out/r.json").read_text())["cases"])
    status, printed = run("test cases.csv --json out/r.json --resume")
    assert (0 < kept < 12, status, f"after {kept} earlier" in printed) == (True, 0, True)


def test_a_run_needs_no_home_and_resumes_from_its_own_device_only(run, monkeypatch):
    run("test cases.csv --device cpu:0 -k right")
    run("test cases.csv --device cpu:0 -k right --json out/r.json")
    assert "after 0 earlier" in run("test cases.csv --device cpu:1 -k right --resume")[1]
    assert "after 1 earlier" in run("test cases.csv --device cpu:0 -k right --resume")[1]
    monkeypatch.setenv("OPSCOPE_HOME", "cases.csv/home")
    assert run("test cases.csv -k right")[0] == 0


def test_tables_of_one_name_have_junit_classes_of_their_own(run):
    for folder in "ab":
        Path(folder).mkdir()
        Path(folder, "cases.csv").write_text(HEADER + row("same"))
    run(f"test a/cases.csv {Path.cwd()}/b/cases.csv --junit out/r.xml")
    cases = ElementTree.parse("out/r.xml").iter("testcase")
    assert [case.get("classname") for case in cases] == ["a/cases", "b/cases"]


@pytest.mark.slow
def test_lost_work_is_the_clusters_fault(run):
    Path("fatal.py").write_text("import os\ndef golden(x): os.kill(os.getpid(), 9)")
    Path("cases.csv").write_text(HEADER + 'only,numpy.tanh,"((8,),)",fp32,fatal.golden')
    status, printed = run("test cases.csv")
    assert (status, "reference process was lost" in printed) == (3, True)


@pytest.mark.parametrize(
    "command",
    [
        "audit model:step --json model.py",
        "audit model.py:step --accept out/r.json --html out/r.json",
        "audit model.py:step --address out/r.json --json out/r.json",
        "capture model.py:step --address out/r.json -o out/r.json",
        "measure model.py:step --json model.py",
        "test cases.csv --junit cases.csv",
    ],
)
def test_an_output_never_overwrites_an_input(run, command):
    Path("out/r.json").write_text('{"findings": []}')
    status, printed = run(command)
    assert (status, "overwrite" in printed) == (2, True)
