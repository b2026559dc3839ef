import re
from pathlib import Path

import numpy as np
import pytest

from opscope.client.cli.main import main
from opscope.hooks import Trace, capture, wrap_primitive

FIXTURE = Path(__file__).parents[2] / "fixtures" / "trace-v1.opscope"
PROGRAM = """
import sys
import numpy as np
from opscope import hooks

double = hooks.wrap_primitive(lambda x: x * 2, "double")

def run(start=1.0):
    for _ in range(3):
        double(np.full(2, start))
        hooks.step()
    return object()

def fail():
    run()
    raise KeyError("lost")

if __name__ == "__main__":
    run(float(sys.argv[1]))
"""
RANKS = """
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
model(torch.tensor([rank * 2.0 + 1])).sum().backward()
optimizer.step()
dist.all_reduce(torch.tensor([rank + 10.0]), dist.ReduceOp.MAX, async_op=True).wait()
dist.recv(torch.zeros(1), 0) if rank else dist.send(torch.tensor([5.0]), 1)
dist.barrier()
dist.destroy_process_group()
"""


@pytest.fixture
def capture_command(shared_cluster, tmp_path, monkeypatch):
    (tmp_path / "program.py").write_text(PROGRAM)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPSCOPE_ADDRESS", str(shared_cluster.address))
    return lambda *words: main(["capture", "-o", "run.opscope", *words])


@pytest.mark.parametrize(
    ("target", "value"), [(["program.py:run"], 2), (["program:run"], 2), (["program.py", "--", "4"], 8)]
)
def test_capture_takes_each_kind_of_target(capture_command, capsys, target, value):
    assert capture_command("--tensors", "--steps", "0,2", *target) == 0
    found = [(record.step, record.outputs[0].value[0]) for record in Trace.load("run.opscope")]
    assert found == [(0, value), (2, value)]
    assert capsys.readouterr().out.startswith("Trace of 2 records")


def test_a_target_that_raises_leaves_its_records(capture_command, capsys):
    assert capture_command("program.py:fail") == 2
    errors = capsys.readouterr().err
    assert "The 3 records so far are in run.opscope" in errors
    assert "KeyError: 'lost'" in errors


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["--ops", "triple"], "no op was recorded. Check the filters"),
        (["--phases", "sideways"], "'forward' or 'backward'"),
        (["-o", "missing/run.opscope"], "No such file or directory"),
        (["-o", "program.py"], "over a Python file"),
    ],
)
def test_a_mistake_in_capture_gets_one_message(capture_command, capsys, words, advice):
    assert capture_command("program.py:run", *words) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert advice in message


def test_show_prints_a_plain_table_without_a_framework(cli):
    done = cli("show", FIXTURE, "linear", PYTHONPROFILEIMPORTTIME="1")
    assert done.stdout.splitlines()[1:] == [
        "step  record             module  source      tensor        min  max  mean   norm",
        "   0  linear.0.forward   0       model.py:2  float32[1,2]    5   11     8  12.08",
        "   0  linear.0.backward  0       model.py:2  float32[2,2]    1    2   1.5  3.162",
    ]
    assert " torch" not in done.stderr


def test_show_can_list_only_the_records_with_a_nan_or_inf(tmp_path, capsys):
    with capture(path=tmp_path / "run"):
        spoilt = wrap_primitive(lambda x: x * np.inf, "spoil")(wrap_primitive(np.exp)(np.ones(3)))
        wrap_primitive(np.tanh)(spoilt)

    def listed(*words):
        assert main(["show", str(tmp_path / "run"), *words, "--nonfinite"]) == 0
        return capsys.readouterr().out

    assert re.findall(r"(\w+).0.forward", listed()) == ["spoil"]
    assert re.findall(r"(\w+).0.forward", listed("-v")) == ["spoil", "tanh"]
    assert "No NaN or Inf" in listed("exp")


def test_show_can_list_inputs_and_arguments(capsys):
    assert main(["show", str(FIXTURE), "to.*.forward", "-v"]) == 0
    taken, given = capsys.readouterr().out.splitlines()[2:]
    assert "inputs[0] float32[1,2]" in taken
    assert taken.endswith("bfloat16")
    assert "outputs[0] bfloat16[1,2]" in given


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ([__file__], "is not an opscope trace"),
        (["."], "Is a directory"),
        ([str(FIXTURE), "lin"], "no record"),
    ],
)
def test_a_mistake_in_show_gets_one_message(capsys, words, advice):
    assert main(["show", *words]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert advice in message


@pytest.mark.slow
def test_under_torchrun_each_rank_writes_its_own_trace_with_its_collectives(tmp_path, torchrun):
    (tmp_path / "train.py").write_text(RANKS)
    done = torchrun(tmp_path, "-m", "opscope.client", "capture", "train.py", "-o", "run.opscope", "--tensors")
    assert done.returncode == 0, done.stderr
    for rank in range(2):
        trace = Trace.load(tmp_path / f"run.rank{rank}.opscope")
        of_gradients, by_hand = trace["all_reduce.0.forward", 0], trace["all_reduce.0.forward", 1]
        assert (trace.header["rank"], of_gradients.kind, trace.notes) == (rank, "collective", [])
        assert (of_gradients.inputs[0].max, of_gradients.outputs[0].max) == (rank + 0.5, 2)
        assert (by_hand.inputs[0].max, by_hand.outputs[0].max) == (rank + 10, 11)
    if trace.header["versions"]["torch"].startswith(("2.6.", "2.7.", "2.8.", "2.9.", "2.10.")):
        pytest.skip("this PyTorch shows `recv` only as `irecv`; the rest has passed")
    assert by_hand.arguments == {"op": "max"}
    assert trace["recv.0.forward"].outputs[0].value.tolist() == [5]
