import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from opscope.client.cli.main import main

slow = pytest.mark.slow

ENDLESS = """
import itertools, torch
weight = torch.ones(2, requires_grad=True)
for step in itertools.count():
    (weight * (step != 2)).log().sum().backward()
    with torch.no_grad():
        weight.fill_(1)
    weight.grad = None
    if step == 5:
        print("going", flush=True)
"""
RANKS = """
import torch
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters())
for step in range(5):
    (model(torch.ones(2)).sum() / ((step, torch.distributed.get_rank()) != (2, 1))).backward()
    optimizer.step()
"""
TRAINER = """
import tempfile, torch, transformers as hf

class Trainer(hf.Trainer):
    def compute_loss(self, model, batch, **_):
        return model(**batch).loss / (batch["labels"][0, 0] != 7)

config = hf.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
rows = [dict.fromkeys(("input_ids", "labels"), torch.full((4,), 7 if n == 5 else 1)) for n in range(8)]
Trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(rows)
arguments = hf.TrainingArguments(
    tempfile.mkdtemp(dir="."), per_device_train_batch_size=1, gradient_accumulation_steps=2, max_steps=4,
    gradient_checkpointing=True, bf16=True, report_to=[], use_cpu=True,
)
Trainer(hf.GPT2LMHeadModel(config), arguments, train_dataset=rows).train()
"""


def found_in(path):
    return [(each["op"], each["step"]) for each in json.loads(path.read_text())["findings"]]


@slow
def test_a_trainer_script_runs_unchanged_until_its_nan(cli, tmp_path):
    pytest.importorskip("accelerate")
    (tmp_path / "train.py").write_text(TRAINER)
    done = cli("watch", "train.py", "--json", "watch.json", "--repro", "out")
    assert done.returncode == 1 and "train.py:6" in done.stdout, done.stderr
    assert found_in(tmp_path / "watch.json")[0] == ("div", 2)
    assert {"step_2.py", "step_2.pt"} <= {path.name for path in (tmp_path / "out").iterdir()}
    assert any((tmp_path / "out").glob("repro_*_div_0_forward.py"))


@slow
@pytest.mark.parametrize(("fault", "status"), [("", 0), ("module", 1)])
def test_a_script_runs_on_a_worker_if_one_is_named(cli, shared_cluster, programs, tmp_path, fault, status):
    where = "--address", shared_cluster.address, "--device", "cpu:0"
    done = cli("watch", programs / "watched_runs.py", *where, "--json", "watch.json", "--", fault)
    assert (done.returncode, "trained" in done.stdout) == (status, not fault), done.stderr
    assert found_in(tmp_path / "watch.json") == [("log", 3)] * status
    assert (tmp_path / "opscope-repro/step_3.safetensors").exists() == bool(fault)


@slow
def test_under_torchrun_the_ranks_make_one_report(tmp_path):
    (tmp_path / "train.py").write_text(RANKS)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command = [*launch, "-m", "opscope.client", "watch", "train.py", "--json", "watch.json"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and done.stdout.count("1 finding; 3 steps watched") == 1, done.stderr
    [finding] = json.loads((tmp_path / "watch.json").read_text())["findings"]
    assert (finding["op"], finding["step"], finding["rank"]) == ("div", 2, 1)
    assert {path.stem for path in (tmp_path / "opscope-repro").iterdir()} == {"step_2_rank1"}


@slow
def test_a_run_that_goes_on_writes_its_finding_at_once_and_its_report_when_terminated(tmp_path):
    (tmp_path / "train.py").write_text(ENDLESS)
    command = [Path(sys.executable).with_name("opscope"), "watch", "train.py", "--keep-going"]
    command += ["--json", "watch.json", "--tensorboard", "board"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "going\n"
            assert found_in(tmp_path / "watch.json") == [("log", 2)]
        finally:
            process.terminate()
        assert "1 finding" in process.stdout.read()
    assert process.returncode == 128 + signal.SIGTERM
    assert json.loads((tmp_path / "watch.json").read_text())["checked"] > 5
    [events] = (tmp_path / "board").iterdir()
    assert b"weight_norm/" in events.read_bytes()


@pytest.mark.parametrize(
    ("words", "complaint"),
    [(["--every", "0"], "from 1 on"), (["--tensorboard", "train.py"], "--tensorboard takes a folder")],
)
def test_a_wrong_flag_is_refused_before_the_run(tmp_path, monkeypatch, capsys, words, complaint):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text("print('ran')")
    assert main(["watch", "train.py", *words]) == 2
    out, error = capsys.readouterr()
    assert complaint in error and not out


def test_a_script_that_trains_nothing_is_no_pass(cli, tmp_path):
    (tmp_path / "idle.py").write_text("")
    done = cli("watch", "idle.py")
    assert done.returncode == 2 and "no backward pass" in done.stdout
