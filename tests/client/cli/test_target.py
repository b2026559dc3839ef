import argparse

import pytest

from opscope.client import Script
from opscope.client.cli.target import target_of
from opscope.client.errors import UsageError


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my model.py").write_text("def step(): pass")
    (tmp_path / "train.py").touch()


def target(text, *passed_on):
    return target_of(argparse.Namespace(target=text, passed_on=list(passed_on)))


def test_the_three_kinds_of_target_are_told_apart():
    assert target("my model.py:step") == "my model.py:step"
    assert target("net.train:Trainer.step") == "net.train:Trainer.step"
    assert target("train.py", "--lr", "1") == Script("train.py", ("--lr", "1"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["trian.py"], "there is no file trian.py in /"),
        (["trian.py:step"], "there is no file trian.py in /"),
        (["train"], "did you mean train.py"),
        (["train.py:"], "is not a TARGET"),
        (["train.py:step()"], "is not a TARGET"),
        (["src/train:step"], "is not a TARGET"),
        (["train.py:step", "--lr"], "the words after -- are for a script"),
    ],
)
def test_a_mistyped_target_is_refused_before_a_cluster_starts(words, message):
    with pytest.raises(UsageError, match=message):
        target(*words)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--devices", "gpu:0"], "'gpu:0' is not a device"),
        (["--lr", "3"], "a script's own go after --"),
        (["--init", "missing.py"], "there is no file missing.py"),
        (["--address", "missing.json"], "there is no connection file"),
        (["--address", "x", "--devices", "cpu"], "leave them or --address out"),
        (["--devices", "cpu:0", "--device", "cuda"], "cpu:0"),
    ],
)
def test_a_wrong_flag_gets_one_line_and_status_2(cli, flags, message):
    done = cli("measure", "my model.py:step", *flags)
    assert done.returncode == 2 and message in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.parametrize("variable", ["OPSCOPE_LOG", "OPSCOPE_MAX_NESTING", "OPSCOPE_MAX_QUEUED_BYTES"])
def test_a_wrong_variable_is_named_in_one_line(cli, variable):
    done = cli("measure", "my model.py:step", "--devices", "cpu:0", **{variable: "lots"})
    assert done.returncode == 2 and variable in done.stderr and done.stderr.count("\n") == 1
