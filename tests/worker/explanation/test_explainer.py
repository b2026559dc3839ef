"""`--explain`, on a device whose faults are known."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from opscope.client import Client, LocalCluster, RemoteError, audit
from opscope.client.cli.main import main
from opscope.hooks import wrap_primitive

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def toy(programs):
    with (
        LocalCluster("toy:0", init=programs / "devices/subtle_toy.py") as cluster,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("OPSCOPE_EXPLAIN_SECONDS", "150")
        yield cluster


@pytest.fixture(scope="module")
def step(programs):
    return lambda name: f"{programs / 'devices/subtle_steps.py'}:{name}"


def run(cluster, folder, *words):
    """Gives the exit status and the JSON."""
    files = "--json", folder / "results.json", "--repro", folder
    status = main([*map(str, (*words, "--explain", "--address", cluster.address, *files))])
    return status, json.loads((folder / "results.json").read_text())


@pytest.fixture(scope="module")
def audited(toy, step, tmp_path_factory):
    folder = tmp_path_factory.mktemp("explained")
    status, report = run(toy, folder, "audit", step("many"))
    assert status == 1
    return SimpleNamespace(folder=folder, **{each["op"]: each["explanation"] for each in report["findings"]})


ONE_THREAD = "the number of threads is 1 (torch.set_num_threads(1))"
NO_ONEDNN = "oneDNN is off (torch.backends.mkldnn.enabled = False)"
CAUSES = {
    "cumsum": ([[1, 257]], ["dim is 0 instead of 1", "axis 1 of input 0 has length 256 instead of 300"]),
    "tanh": ([[2, 2]], ["input 0 is contiguous"]),
    "atan": ([[1, 1]], ["input 0 has a storage offset of 0"]),
    "erf": ([[1, 1]], ["axis 1 of input 0 has length 40 instead of 37"]),
    "neg_": ([[1, 1]], ["it is not in place (neg)"]),
    "softmax": ([[1, 1]], ["input 0 is scaled to at most 1 in size"]),
    "sigmoid": ([[2, 1]], ["the gradient of output 0 is contiguous"]),
    "expm1": ([[1, 1]], [ONE_THREAD, NO_ONEDNN]),
    "embedding": ([[1], [1, 2]], ["axis 1 of input 1 has length 1 instead of 16"]),
    "exp": ([[1, 1]], []),
    "log1p": ([[1, 1]], []),
}


@pytest.mark.parametrize("op", CAUSES)
def test_it_finds_the_smallest_call_and_lists_just_what_mends_the_fault(audited, op):
    explanation = getattr(audited, op)
    assert (explanation["smallest_shapes"], explanation["goes_away_when"]) == CAUSES[op]
    assert (explanation["own_values"], explanation["notes"]) == ([], [])


def test_it_tries_dtypes_and_arguments(audited):
    assert {"the dtype is float32", "input 2 is left out"} <= {*audited.conv2d["goes_away_when"]}
    assert {NO_ONEDNN, "input 0 is channels-last"} <= {*audited.conv2d["stays_when"]}
    assert audited.conv2d["smallest_shapes"] == [[1, 1, 1, 1], [3, 1, 1, 1], [3]]


def test_it_says_where_the_wrong_elements_lie(audited):
    assert audited.cumsum["pattern"] == "in output 0: everything from column 256 on"
    assert audited.erf["pattern"] == "in output 0: the last 5 of each row (columns 32 to 36)"
    assert audited.conv2d["pattern"] == "in output 0: channel 2 (axis 1)"
    assert audited.tanh["pattern"] == ""


def test_it_says_whether_the_fault_repeats(audited):
    assert audited.tanh["wrong_runs"] == audited.tanh["runs"] > 1 and audited.tanh["same_bits"]
    assert 0 < audited.exp["wrong_runs"] < audited.exp["runs"] and not audited.exp["same_bits"]
    assert (audited.log["wrong_runs"], audited.log["goes_away_when"]) == (0, [])
    assert audited.log["smallest_shapes"] == [[3, 300]]


@pytest.mark.parametrize("op", ["sigmoid", "expm1"])
def test_a_repro_is_one_short_file_that_shows_the_fault(audited, op):
    [script] = audited.folder.glob(f"repro_*_{op}_*")
    assert script.stat().st_size < 6000
    shown = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert shown.returncode == 1, shown.stderr
    if op == "sigmoid":
        assert subprocess.run([sys.executable, script, "cpu"], capture_output=True).returncode == 0


def test_a_run_that_raises_is_explained_too(toy, step):
    with Client(toy.address) as client, pytest.raises(RemoteError) as raised:
        client.audit(step("failing"), explain=True)
    assert raised.value.report.findings[0].explanation.goes_away_when == ("input 0 is contiguous",)


def test_the_custom_ops_of_a_script_are_explained(toy, programs, tmp_path):
    _, report = run(toy, tmp_path, "audit", programs / "devices/custom_ops_script.py")
    shapes = {each["op"]: each["explanation"]["smallest_shapes"] for each in report["findings"]}
    assert shapes == {"Scaled": [[1, 65], [65]], "Square": [[1, 17]]}


def test_an_audit_in_this_process_has_its_trials_made_in_another(monkeypatch):
    import torch

    def kernel(x):
        if x.numel() == 1:
            os.abort()
        return x + (2 if x.is_contiguous() else 3)

    monkeypatch.setenv("OPSCOPE_EXPLAIN_SECONDS", "150")
    with audit(explain=True) as report:
        wrap_primitive(kernel, reference=lambda x: x + 2)(torch.arange(6.0)[::2])
    explanation = report.findings[0].explanation
    assert (explanation.goes_away_when, explanation.smallest_shapes) == (("input 0 is contiguous",), ((2,),))
    assert explanation.notes[0].startswith("A trial crashed its worker (SIGABRT)")


def test_a_case_of_a_table_is_explained(toy, tmp_path, capsys):
    table = tmp_path / "cases.csv"
    table.write_text(
        "api_name,tensor_view_shapes,tensor_dtypes,attributes\n"
        "torch.cumsum,\"((2,300),)\",fp32,{'dim': 1}\n"
        'torch.nn.functional.silu,"((2,30),)",fp32,\n'
        'torch.abs,"((2,30),)",fp32,\n'
    )
    status, results = run(toy, tmp_path, "test", table, "--backward")
    shapes = [case["explanation"] and case["explanation"]["smallest_shapes"] for case in results["cases"]]
    assert (status, shapes) == (1, [[[1, 257]], [[1, 1]], None])
    assert "has length 256 instead of 300" in capsys.readouterr().out
    assert not list(tmp_path.glob("*.safetensors"))


def test_a_row_of_a_sweep_is_explained(toy, tmp_path):
    status, results = run(toy, tmp_path, "sweep", "--ops", "tanh,cos,sqrt", "--dtypes", "float32")
    rows = {row["op"]: row["explanation"] for row in results["ops"]}
    assert status == 1 and rows["tanh"]["goes_away_when"] == ["input 0 is contiguous"]
    assert rows["cos"]["wrong_runs"] == rows["cos"]["runs"] > 0  # It overwrites its input.
    assert subprocess.run([sys.executable, tmp_path / "repro_cos_float32.py"]).returncode == 1
    assert rows["sqrt"]["goes_away_when"] == ["the dtype is float64"]


def test_a_trial_that_crashes_or_hangs_loses_nothing(toy, step, tmp_path, monkeypatch):
    monkeypatch.setenv("OPSCOPE_EXPLAIN_SECONDS", "30")
    status, report = run(toy, tmp_path, "audit", step("punishing"))
    erfc, tan, tanh = (each["explanation"] for each in report["findings"])
    assert (status, report["complete"], report["stopped"]) == (1, True, None)
    assert erfc["goes_away_when"] == ["the dtype is float64"] and erfc["smallest_shapes"] == [[4]]
    assert erfc["notes"][0] == "A trial crashed its worker (SIGSEGV): torch.Tensor.erfc(float32[2])"
    assert tan["notes"] == ["A trial hung or took too long, and was stopped: the dtype is float64"]
    assert (tan["goes_away_when"], tan["smallest_shapes"]) == ([], [[1]])
    assert tanh["goes_away_when"] == ["input 0 is contiguous"]
