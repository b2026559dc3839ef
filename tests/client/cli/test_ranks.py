"""`audit` with ranks, on the pool and under torchrun."""

import json

import pytest

from opscope.client.cli.main import main


def summary_of(path):
    report = json.loads(path.read_text())
    return [(f["op"], f["rank"], f["ranks"]) for f in report["findings"]], report["stopped"]


@pytest.mark.cluster
def test_on_the_pool_a_rank_that_raises_is_named_and_the_findings_are_kept(cli, programs, tmp_path):
    where = "--devices", "cpu:0,cpu:1", "--nproc", "2"
    done = cli("audit", programs / "ranked_steps.py", *where, "--json", "a.json", "--", "fail", 1, "raises")
    assert (done.returncode, done.stdout.split()[-3:]) == (2, ["on", "2", "ranks"])
    assert summary_of(tmp_path / "a.json") == (
        [("gelu", 0, [0, 1])],
        "rank 1 failed first: Planned: on purpose",
    )


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("failure", "finding", "cause"),
    [
        ((1, "raises"), ("gelu", 0, [0, 1]), "rank 1: Planned: on purpose"),
        ((0, "dies"), ("gelu", 1, [1]), "rank 0 died or hangs"),
    ],
)
def test_under_torchrun_one_report_names_the_rank_that_failed(
    torchrun, programs, tmp_path, failure, finding, cause
):
    audit = "-m", "opscope.client", "audit", programs / "ranked_steps.py"
    done = torchrun(tmp_path, *audit, "--json", "a.json", "--", "fail", *failure)
    findings, stopped = summary_of(tmp_path / "a.json")
    assert findings == [finding]
    assert stopped.startswith(cause)
    assert (done.returncode, done.stdout.count("Stopped early")) == (1, 1)


@pytest.mark.parametrize("command", [["audit"], ["capture", "-o", "run.opscope"]])
@pytest.mark.parametrize(
    ("flags", "advice"), [(["--nproc", "2"], "leave --nproc out"), (["--ranks", "2-3"], "which are 0 to 1")]
)
def test_under_a_launcher_flags_that_do_not_fit_the_job_are_refused(
    monkeypatch, capsys, tmp_path, command, flags, advice
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main([*command, "math:hypot", *flags]) == 2
    assert advice in capsys.readouterr().err
