"""`opscope sweep`, on a device with faulty kernels."""

import json
import runpy
import subprocess
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from opscope.client import Client, LocalCluster
from opscope.client.cli.main import main
from opscope.hooks import capture

FAULTS = {
    "gelu": ("", "forward"),
    "silu": ("", "backward"),
    "tanh": ("strided", "forward"),
    "cumsum": ("length", "forward"),
    "atan": ("offset", "forward"),
    "asinh": ("out=", "wrote outside argument out"),
    "cos": ("", "overwrote the input"),
    "softmax": ("large values", "NaN or Inf"),
    "relu": ("NaN", "forward"),
    "round": ("halves", "forward"),
    "neg": ("in place", "forward"),
    "sqrt": ("", "output 0 is float64"),
    "rand_like": ("length", "do not follow uniform"),
}
OTHERS = {"sub": "pass", "nan_to_num": "unsupported", "empty_like": "unchecked", "equal": "unchecked"}
OTHERS |= {"randn": "pass", "instance_norm": "pass"}


@pytest.fixture(scope="module")
def toy(programs):
    with LocalCluster("toy:0", init=programs / "devices/faulty_toy.py") as cluster:
        yield cluster


def sweep(cluster, *words):
    return main(["sweep", "--address", cluster.address, *map(str, words)])


def rows_of(path):
    return {row["op"]: row for row in json.loads(path.read_text())["ops"]}


@pytest.fixture(scope="module")
def swept(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    files = [word for flag in ("json", "junit", "html", "repro") for word in (f"--{flag}", folder / flag)]
    status = sweep(toy, "--ops", ",".join([*FAULTS, *OTHERS]), "--dtypes", "float32", *files)
    return SimpleNamespace(status=status, folder=folder, rows=rows_of(folder / "json"))


@pytest.mark.slow
@pytest.mark.parametrize("op", FAULTS)
def test_each_fault_is_found_by_the_variation_that_is_meant_for_it(swept, op):
    row, (variation, message) = swept.rows[op], FAULTS[op]
    assert (swept.status, row["status"], row["dtype"]) == (1, "wrong", "float32")
    assert variation in row["variation"] and bool(variation) == bool(row["variation"])
    assert message in row["message"]


@pytest.mark.slow
def test_a_missing_kernel_and_an_op_that_cannot_be_judged_are_neither_wrong_nor_passes(swept):
    assert {op: swept.rows[op]["status"] for op in OTHERS} == OTHERS
    assert swept.rows["sub"]["cases"] > 100
    suite = ElementTree.parse(swept.folder / "junit").getroot()
    assert (suite.get("failures"), suite.get("skipped")) == (str(len(FAULTS)), "3")
    assert 'id="tanh-float32"' in (swept.folder / "html").read_text()


@pytest.mark.slow
def test_a_failure_is_shrunk(swept):
    assert swept.rows["tanh"]["case"] == "torch.tanh(float32[2, 2] strides [1, 2])"
    assert "257" in swept.rows["cumsum"]["case"]


@pytest.mark.slow
@pytest.mark.parametrize("op", sorted({*FAULTS} - {"sqrt", "rand_like"}))
def test_a_repro_shows_the_fault_on_the_device_and_not_on_the_host(swept, toy, op):
    def verdicts(path):
        statuses = []
        for device in ("toy", "cpu"):
            sys.argv = [path, device]
            statuses.append(runpy.run_path(path)["main"]())
        return statuses

    with Client(toy.address) as client:
        assert client.run(verdicts, swept.rows[op]["repro"]) == [1, 0]


@pytest.mark.slow
def test_accept_fails_only_on_what_is_new_and_resume_runs_only_the_rest(swept, toy, tmp_path):
    results, baseline = tmp_path / "results.json", tmp_path / "baseline.json"
    results.write_bytes((swept.folder / "json").read_bytes())
    words = "--ops", "gelu,nan_to_num,amax", "--dtypes", "fp32", "--resume", "--json", results, "--accept"
    assert sweep(toy, *words, swept.folder / "json") == 1
    rows = rows_of(results)
    assert (rows["gelu"]["known"], rows["amax"]["known"]) == (True, False)
    assert rows["gelu"]["seconds"] == swept.rows["gelu"]["seconds"]

    baseline.write_bytes(results.read_bytes())
    assert sweep(toy, *words, baseline) == 0
    baseline.write_text(results.read_text().replace('"unsupported"', '"pass"'))
    assert sweep(toy, *words, baseline) == 1
    assert rows_of(results)["nan_to_num"]["regressed"]


@pytest.mark.slow
def test_a_sweep_leaves_pytorchs_flags_free_to_be_set(swept, toy):
    def set_a_flag():
        import torch

        torch.backends.mkldnn.enabled = False

    with Client(toy.address) as client:
        client.run(set_a_flag)


@pytest.mark.slow
def test_a_crash_and_a_hang_cost_their_own_ops_alone(toy, tmp_path):
    import torch

    with capture() as trace:
        x = torch.linspace(-1, 1, 200)
        x.cosh(), x[:5].sinh(), x.sinh(), x.view(10, 20).tanh(), x.view(10, 20).T.atan()
    trace.save(tmp_path / "model.opscope")
    words = "--like", tmp_path / "model.opscope", "--json", tmp_path / "json", "--repro", tmp_path
    assert sweep(toy, *words, "--timeout", 3) == 1
    rows = rows_of(tmp_path / "json")
    assert {op for op, row in rows.items() if row["status"] != "pass"} == {"cosh", "sinh"}
    assert (rows["cosh"]["status"], rows["sinh"]["status"]) == ("crash", "crash")
    assert "more than 3 s" in rows["cosh"]["message"] and "SIGSEGV" in rows["sinh"]["message"]
    assert rows["sinh"]["case"] == "torch.Tensor.sinh(float32[200])"
    assert subprocess.run([sys.executable, rows["sinh"]["repro"]]).returncode == -11


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--ops", "sofmax"], "it has softmax"),
        (["--ops", "bitwise_and", "--dtypes", "float32"], "defines none of these ops"),
    ],
)
def test_ops_that_do_not_exist_are_refused(shared_cluster, capsys, words, message):
    assert sweep(shared_cluster, *words) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--dtypes", "float33"], "is no dtype"),
        (["--accept", "other.json"], "does not hold results of `opscope sweep`"),
        (["--accept", "sweep.json", "--json", "sweep.json"], "named twice"),
        (["--like", "other.json"], "other.json"),
    ],
)
def test_bad_input_is_refused_before_a_cluster_is_needed(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.json").write_text('{"findings": []}')
    (tmp_path / "sweep.json").write_text('{"ops": []}')
    assert main(["sweep", *words]) == 2
    assert message in capsys.readouterr().err
