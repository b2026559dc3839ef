"""`opscope test`, from a table to its results."""

import csv
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

from opscope.client import LocalCluster
from opscope.client.cases.formats import CASES_JSON
from opscope.client.cli.main import main

ROOT = Path(__file__).parents[3]
COLUMNS = {
    "shapes": "tensor_view_shapes",
    "dtypes": "tensor_dtypes",
    "golden": "golden_api",
    "outs": "output_tensor_indexes",
    "ranges": "input_data_ranges",
    "strides": "tensor_view_strides",
    "tolerances": "precision_tolerances",
    "atol": "absolute_precision",
}
THREE = "((4,),(4,),(4,))"
F = "torch.nn.functional"


def case(function, shapes="((40,),)", dtypes="fp32", **cells):
    cells = {"api_name": function, "shapes": shapes, "dtypes": dtypes, **cells}
    return {COLUMNS.get(name, name): cell for name, cell in cells.items()}


@pytest.fixture
def write_table(tmp_path, programs, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(programs / "table_kernels.py", "kernels.py")

    def write(cases):
        rows = [{"testcase_name": name, **cells} for name, cells in cases.items()]
        with open("cases.csv", "w", newline="") as file:
            table = csv.DictWriter(file, dict.fromkeys(column for row in rows for column in row))
            table.writeheader()
            table.writerows(rows)

    return write


def results(path="results.json"):
    return {entry["name"]: entry for entry in json.loads(Path(path).read_text())["cases"]}


def statuses():
    return {name: entry["status"] for name, entry in results().items()}


@pytest.fixture
def run(write_table, shared_cluster):
    def run(cases, *flags):
        write_table(cases)
        pool = [] if "--devices" in flags else ["--address", shared_cluster.address]
        return main(["test", "cases.csv", "--json", "results.json", *pool, *flags])

    return run


@pytest.fixture
def start(shared_cluster):
    started = []

    def start(*flags, address=shared_cluster.address):
        command = [sys.executable, "-m", "opscope.client", "test", "cases.csv", "--address", address, *flags]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def logged(size, **cells):
    return case("kernels.logged", f"(({size},),)", attributes="{'log':'log'}", golden="disable", **cells)


def log():
    return Path("log").read_text().splitlines() if Path("log").exists() else []


def test_the_example_table_passes_forward_and_backward_on_every_device(cli, shared_cluster, tmp_path):
    flags = "--backward", "--repeat", 2, "--json", "results.json", "--address", shared_cluster.address
    done = cli("test", ROOT / "docs/examples/operators.csv", *flags)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[-1].startswith("13 passed, 1 skipped, 1 ran unchecked in ")
    assert {entry["device"] for entry in results(tmp_path / "results.json").values()} == {
        "cpu:0",
        "cpu:1",
        None,
    }


def test_calls_of_every_form_pass_on_correct_kernels(run):
    indexes = {"dtypes": "(fp32,int64,fp32)", "ranges": "(None,(0,3))"}
    cases = {
        "attribute between": case(
            "torch.scatter_add", "((4,4),(2,4),(2,4))", attributes="{'dim':0}", **indexes
        ),
        "attribute first": case("torch.einsum", "((4,5),(5,6))", attributes="{'equation':'ij,jk'}"),
        "number for a tensor": case("torch.mul", attributes="{'other':'1/3'}"),
        "absent in the middle": case("torch.clamp", "((4,),None,(4,))"),
        "spread": case("torch.broadcast_tensors", "((2,1),(1,3))"),
        "lists in place": case("torch._foreach_mul_", "(((2,),(3,)),)", attributes="{'scalar':2.0}"),
        "running statistics": case(f"{F}.batch_norm", "((8,4),(4,),(4,))", attributes="{'training':True}"),
        "dtype": case("torch.Tensor.to", attributes="{'dtype':'bf16'}"),
        "format": case("torch.clone", "((2,3,4,4),)", attributes="{'memory_format':'channels_last'}"),
        "no tensors": case("torch.arange", "()", "", attributes="{'start':0,'end':5,'step':0.5}"),
        "plain result": case("torch.equal", "((4,),(4,))"),
        "overload": case("torch.ops.aten.add.out", THREE, outs="2"),
        "out that grows": case("torch.add", "((4,),(4,),(0,))", outs="2"),
        "expanded": case("torch.mul", "((3,4),(3,4))", strides="((0,1),(1,3))"),
        "empty": case("torch.add", "((0,3),())"),
        "float8": case(f"{F}.pad", dtypes="fp8_e5m2", attributes="{'pad':[1,2]}"),
        "complex": case("torch.mul", "((4,),(4,))", "c64"),
        "NaN by rights": case("torch.log"),
        "in place against plain": case("torch.Tensor.relu_", golden="torch.relu"),
        "against NumPy": case("torch.tanh", golden="numpy.tanh"),
        "dropout inside": case(
            f"{F}.scaled_dot_product_attention", ((2, 4, 8),) * 3, attributes="{'dropout_p':0.5}"
        ),
    }
    assert run(cases, "--backward") == 0
    assert {
        name: (entry["status"], entry["unchecked"]) for name, entry in results().items()
    } == dict.fromkeys(cases, ("pass", False))
    assert {name for name, entry in results().items() if "backward unchecked" in entry["message"]} == {
        *("no tensors", "plain result", "overload", "against NumPy")
    }


def test_only_wrong_numbers_fail_and_each_other_outcome_gives_its_reason(run, capsys):
    expected = {
        "right": (case("numpy.tanh"), "pass", ""),
        "written": (case("kernels.add_into", THREE, outs="2", golden="numpy.add"), "pass", ""),
        "wrong": (case("kernels.rough_tanh", golden="numpy.tanh"), "fail", "1% too large"),
        "unwritten": (
            case("kernels.add_without_writing", THREE, outs="2", golden="numpy.add"),
            "fail",
            "argument out",
        ),
        "run only": (case("numpy.tanh", golden="disable"), "pass", "unchecked"),
        "random": (case("numpy.random.permutation"), "skip", "unchecked: random"),
        "disabled": (case("numpy.tanh", is_enabled="False"), "skip", "is_enabled"),
        "no library": (case("vendor_npu.gelu"), "skip", "vendor_npu is not installed"),
        "no op library": (case("torch.ops.vendor.gelu"), "skip", "torch.ops.vendor is not installed"),
        "no dtype": (case("numpy.tanh", dtypes="hifloat8"), "skip", "hifloat8"),
        "misspelt": (case("numpy.tanhh"), "error", "row 12, column api_name"),
        "misspelt op": (case("torch.ops.aten.tanhh"), "error", "did you mean 'tanh'"),
        "misspelt golden": (case("numpy.tanh", golden="numpy.tanhh"), "error", "column golden_api"),
        "golden raises": (case("numpy.tanh", golden="numpy.add"), "error", "reference numpy.add failed"),
        "golden gives more": (case("numpy.tanh", golden="numpy.modf"), "error", "gives 2 outputs"),
        "raises": (case("numpy.add", "((4,),(5,))"), "error", "could not be broadcast"),
        "bad row": (case("numpy.tanh", "((4,"), "error", "row 18, column tensor_view_shapes"),
        "no result": (case("kernels.nothing"), "error", "nothing to check"),
    }
    assert run({name: cells for name, (cells, _, _) in expected.items()}) == 1
    assert statuses() == {name: status for name, (_, status, _) in expected.items()}
    for name, (_, _, reason) in expected.items():
        assert reason in results()[name]["message"], name
    assert "2 passed, 2 failed, 4 skipped, 2 ran unchecked, 8 errors" in capsys.readouterr().out


def test_stated_tolerances_replace_the_judge_both_ways(run):
    rough = {"function": "kernels.rough_tanh", "golden": "numpy.tanh"}
    tail = {"function": "kernels.tanh_with_a_bad_tail", "golden": "numpy.tanh"}
    cases = {
        "pass rtol": case(**rough, tolerances="((0.011,0),)"),
        "fail rtol": case(**rough, tolerances="((0.009,0),)"),
        "pass atol": case(**rough, atol="0.011"),
        "fail atol": case(**rough, atol="0.001"),
        "pass share": case(**tail, tolerances="((0.001,0.025),)"),
        "fail share": case(**tail, tolerances="((0.001,0.02),)"),
        "fail tighter than rounding": case("numpy.exp", dtypes="fp16", tolerances="((1e-9,0),)"),
        "pass atol alone allows rounding": case("numpy.exp", dtypes="bf16", atol="1e-8"),
        "pass second output": case("numpy.frexp", dtypes="fp16", tolerances="((0,0),(0,0))"),
        "error too many": case("numpy.exp", tolerances="((0,0),(0,0))"),
    }
    run(cases)
    assert statuses() == {name: name.split()[0] for name in cases}


def test_other_bits_fail_only_under_repeat(run):
    cases = {"wavers": case("kernels.copy_that_wavers", golden="disable"), "seeded": case("torch.rand_like")}
    assert run(cases) == 0
    assert run(cases, "--repeat", "3") == 1
    assert statuses() == {"wavers": "fail", "seeded": "skip"}
    assert "run 2 gave other bits" in results()["wavers"]["message"]


def test_inputs_follow_from_the_name_alone(run):
    run({"one": logged(3)})
    run({"other": logged(3)})
    run({"before": case("numpy.abs"), "one": logged(3)})
    first, other, again = log()
    assert first == again != other


def test_time_gives_each_case_that_passes_a_median(run, capsys):
    run({"right": case("numpy.tanh"), "wrong": case("numpy.tanh", golden="numpy.sin")}, "--time")
    assert results()["right"]["median"] > 0
    assert results()["wrong"]["median"] is None
    assert "IQR" in capsys.readouterr().out


@pytest.mark.slow
def test_a_faulty_back_end_fails_exactly_its_own_rows_and_their_repros_show_it(run):
    Path("back_end.py").write_text(
        "import torch\n"
        "library = torch.library.Library('aten', 'IMPL')\n"
        "library.impl('silu', lambda x: x * torch.sigmoid(1.01 * x), 'CPU')\n"
        "library.impl('tanh_backward', lambda gradient, y: gradient * (1 - y), 'CPU')\n"
        "library.impl('sin', lambda x: x.sin_(), 'CPU')\n"
        "@torch.library.custom_op('vendor::cuda_only', mutates_args=(), device_types='cuda')\n"
        "def cuda_only(x: torch.Tensor) -> torch.Tensor: ...\n"
    )
    cases = {
        "../silu": case(f"{F}.silu", "((5,8),)", strides="((1,9),)"),
        "tanh": case("torch.tanh"),
        "sin": case("torch.sin"),
        "sigmoid": case("torch.sigmoid"),
        "cuda": case("torch.ops.vendor.cuda_only"),
    }
    assert run(cases, "--backward", "--devices", "cpu:0", "--init", "back_end.py", "--repro", "repros") == 1
    silu, tanh, sin, sigmoid, cuda = results().values()
    assert silu["message"].startswith("forward: output 0")
    assert tanh["message"].startswith("backward: the gradient of the input")
    assert sin["message"].startswith("forward: the input after the call")
    assert (sigmoid["status"], cuda["status"]) == ("pass", "skip")
    assert silu["repro"] == "repros/repro__silu.py"
    shown = subprocess.run([sys.executable, silu["repro"]], capture_output=True, text=True)
    assert (shown.returncode, shown.stdout[:33]) == (1, f"FAULT in {F}.silu")


@pytest.mark.slow
def test_a_crash_or_a_timeout_is_an_error_of_that_case_alone(run):
    cases = {name: case(f"kernels.{name}", golden="disable") for name in ("crash", "hang")}
    Path("slow.py").write_text("import time\nfrom numpy import tanh\ntime.sleep(1.2)")
    assert (
        run(
            cases | {"slow import": case("slow.tanh", golden="disable")},
            "--devices",
            "cpu:0",
            "--timeout",
            "1",
        )
        == 3
    )
    assert statuses() == {"crash": "error", "hang": "error", "slow import": "pass"}
    assert "SIGSEGV" in results()["crash"]["message"]
    assert "ran for more than 1 s" in results()["hang"]["message"]


def test_a_full_queue_only_slows_the_run(run, monkeypatch):
    monkeypatch.setenv("OPSCOPE_MAX_QUEUED_REQUESTS", "1")
    assert run({f"case {size}": logged(size) for size in range(1, 21)}, "--devices", "cpu:0") == 0
    assert len(log()) == 20


def test_a_lost_broker_gives_errors_and_never_failures(write_table, start, until):
    write_table({f"case {size}": logged(size) for size in range(1, 31)})
    Path("log.hold-2").touch()
    with LocalCluster("cpu:0") as cluster:
        process = start("--json", "results.json", address=cluster.address)
        until(lambda: len(log()) == 2)
        psutil.Process(cluster._processes[0].pid).kill()
        assert process.wait() == 3
    assert list(statuses().values()) == ["pass"] + ["error"] * 29
    assert process.stdout.read().count("BrokerLost") <= 2


@pytest.mark.parametrize(("stop", "flags"), [(signal.SIGKILL, ["--json", "r.json"]), (signal.SIGINT, [])])
@pytest.mark.slow
def test_results_are_whole_after_an_interruption_and_resume_runs_only_the_rest(
    write_table, start, until, stop, flags
):
    write_table({f"case {size}": logged(size) for size in (1, 2, 3)})
    Path("log.hold-3").touch()
    flags = [*flags, "--csv", "r.csv", "--junit", "r.xml"]
    process = start(*flags)
    until(lambda: len(log()) == 3 and Path("r.xml").read_text().count('"cases"') == 2)
    process.send_signal(stop)
    process.wait()
    assert len(Path("r.csv").read_text().splitlines()) == 3
    assert ElementTree.parse("r.xml").find(".//error").get("message") == "the run did not finish"

    Path("log.hold-3").unlink()
    assert start(*flags, "--resume").wait() == 0
    assert [len(json.loads(line)) for line in log()[3:]] == [3]
    names = [entry.get("name") for entry in ElementTree.parse("r.xml").iter("testcase")]
    assert names == ["case 1", "case 2", "case 3"]


def test_resume_keeps_failures_and_reruns_errors_and_edited_rows(run, capsys):
    cases = {"kept": logged(1), "edited": logged(2), "wrong": case("numpy.tanh", golden="numpy.sin")}
    cases["late"] = case("later.tanh", golden="disable")
    Path("later.py").write_text("import numpy")
    run(cases)
    Path("later.py").write_text("from numpy import tanh")
    assert run(cases | {"edited": logged(3)}, "--resume") == 1
    assert statuses() == {"kept": "pass", "edited": "pass", "wrong": "fail", "late": "pass"}
    assert [len(json.loads(line)) for line in log()[2:]] == [3]
    assert "after 2 earlier results" in capsys.readouterr().err


def test_results_of_the_first_version_can_be_resumed_from():
    passed, failed = CASES_JSON.read(ROOT / "tests/fixtures/cases-v1.json")
    assert (passed.status, failed.status, failed.columns) == ("pass", "fail", {"remark": "wrong"})


def test_users_text_stays_text_in_every_output(run, capsys):
    name = "=cmd|' /C calc'!A0 \x1b[2J<b>&[red]"
    cases = {name: case("numpy.tanh", golden="numpy.sin", **{"@remark": "+1", "status": "-x"})}
    cases |= {
        "off": case("numpy.tanh", is_enabled="no"),
        "typo": case("numpy.tanhh"),
        "fine": case("numpy.tanh"),
    }
    run(cases, "--csv", "out/r.csv", "--junit", "r.xml")
    assert "\\x1b[2J<b>&[red]" in capsys.readouterr().out
    assert results()[name]["columns"] == {"@remark": "+1", "status": "-x"}
    with open("out/r.csv", newline="") as file:
        row = next(csv.DictReader(file))
    assert [row[key] for key in ("name", "status", "'@remark", "status (table)")] == [
        f"'{name}",
        "fail",
        "'+1",
        "'-x",
    ]
    suite = ElementTree.parse("r.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "skipped", "errors")] == ["4", "1", "1", "1"]
    assert [entry[-1].tag for entry in suite] == ["failure", "skipped", "error", "properties"]


def test_a_pattern_runs_only_its_cases(run):
    assert run({"add": case("numpy.abs"), "bad": case("numpy.tanhh")}, "-k", "add") == 0
    assert statuses() == {"add": "pass"}


@pytest.mark.parametrize(
    ("function", "flags", "message"),
    [
        ("vendor_npu.gelu", [], "every case was skipped"),
        ("numpy.tanhh", [], "did you mean 'tanh'"),
        ("numpy.tanh", ["-k", "gelu"], "matches none"),
        ("numpy.tanh", ["--device", "npu"], "cpu:0"),
        ("numpy.tanh", ["--repeat", "0"], "1 or more"),
        ("numpy.tanh", ["--csv", "cases.csv"], "would overwrite"),
        ("numpy.tanh", ["--csv", "."], "Is a directory"),
        ("numpy.tanh", ["--json", "kernels.py", "--resume"], "cannot resume from kernels.py"),
    ],
)
def test_the_users_mistakes_exit_with_2(run, capsys, function, flags, message):
    assert run({"only": case(function)}, *flags) == 2
    assert message in "".join(capsys.readouterr())
