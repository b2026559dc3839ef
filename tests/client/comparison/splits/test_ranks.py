"""One process against the same training split over real ranks."""

import json
import runpy
import shutil

import pytest

from opscope.client import compare
from opscope.client.cli.main import main
from opscope.hooks import Trace, capture

pytestmark = pytest.mark.slow

RIGHT = ["ddp", "fsdp", "fsdp_bfloat16", "dtensor", "sequence", "by_hand", "by_hand_bfloat16"]
WRONG = {
    "ddp_summed": ("head", "backward", "twice as large, as if summed over 2 ranks and not averaged"),
    "never_averaged": ("head", "backward", "never averaged over the ranks"),
    "same_rows": ("head", "backward", "B never computes"),
    "dtensor_partial": ("blocks.1.mlp.down", "forward", "a partial sum that was never reduced"),
    "words_never_summed": ("embed", "forward", "a partial sum that was never reduced"),
    "by_hand_bias": ("blocks.1.attention.out", "forward", "as if a bias were added on every rank"),
    "by_hand_heads": ("blocks.1.attention", "forward", "What it hands to blocks.1.attention.out"),
    "by_hand_backward": ("blocks.1.attention.qkv", "backward", "a partial sum that was never reduced"),
}


@pytest.fixture(scope="module")
def folder(capture_ranks, programs, tmp_path_factory):
    train = runpy.run_path(str(programs / "split_runs.py"))["train"]
    folder = tmp_path_factory.mktemp("splits")
    for name, tensors in (("plain", True), ("plain.summaries", False)):
        with capture(path=folder / f"{name}.opscope", tensors=tensors):
            train()
    summaries = ["ddp.summaries", "ddp_summed.summaries", "fsdp.summaries"]
    return capture_ranks(folder, 2, *RIGHT, *WRONG, *summaries, "fsdp_again", "by_hand_one_rank")


def compared(folder, a, b):
    return compare(folder / f"{a}.opscope", folder / f"{b}.opscope")


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_split_is_clean_and_complete_either_way_round(folder, name):
    for report in (compared(folder, "plain", name), compared(folder, name, "plain")):
        assert (report.findings, report.complete) == ([], True), report
        assert report.checked > 90


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_split_is_one_finding_that_says_what_it_looks_like(folder, name):
    module, phase, words = WRONG[name]
    [finding] = compared(folder, "plain", name).findings
    assert (finding.module, finding.phase, finding.step, finding.ranks) == (module, phase, 0, (0, 1))
    assert words in finding.message


def test_a_fault_of_one_rank_names_that_rank(folder):
    [finding] = compared(folder, "plain", "by_hand_one_rank").findings
    assert (finding.module, finding.rank, finding.ranks) == ("blocks.1.norm2", 1, (1,))


def test_a_finding_has_the_modules_path_in_a(folder):
    assert [finding.module for finding in compared(folder, "ddp_summed", "plain").findings] == ["module.head"]


@pytest.mark.parametrize("other", ["fsdp_again", "ddp", "dtensor"])
def test_two_right_splits_agree_with_each_other(folder, other):
    assert compared(folder, "fsdp", other).findings == []


def test_two_runs_with_the_same_ranks_are_compared_rank_by_rank(folder):
    findings = compared(folder, "by_hand", "by_hand_one_rank").findings
    assert (findings[0].op, findings[0].module, findings[0].ranks) == ("layer_norm", "blocks.1.norm2", (1,))
    [finding] = compared(folder, "ddp", "ddp_summed").findings
    assert "summed over 2 ranks" in finding.message


def test_summaries_show_what_they_can_and_ask_for_tensors(folder):
    report = compared(folder, "plain.summaries", "ddp.summaries")
    assert (report.findings, report.complete) == ([], False)
    assert "Capture both runs with --tensors" in str(report)
    [finding] = compared(folder, "plain.summaries", "ddp_summed.summaries").findings
    assert "It may begin in the forward pass, which was not seen" in finding.message
    with pytest.raises(ValueError, match="Capture both runs with --tensors"):
        compared(folder, "plain.summaries", "fsdp.summaries")


def test_the_traces_of_ranks_may_be_given_as_a_list(folder):
    ranks = [Trace.load(folder / f"ddp_summed.rank{rank}.opscope") for rank in range(2)]
    assert len(compare(folder / "plain.opscope", ranks).findings) == 1


def test_a_run_that_lacks_a_rank_is_refused(folder, tmp_path):
    shutil.copy(folder / "ddp.rank0.opscope", tmp_path)
    with pytest.raises(ValueError, match="not those of one whole run"):
        compare(folder / "plain.opscope", tmp_path / "ddp.opscope")


def test_the_command_takes_the_name_of_a_run_and_overwrites_none_of_its_files(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    words = ["compare", "plain.opscope", "ddp_summed.opscope"]
    assert main([*words, "--json", "r.json", "--html", "r.html"]) == 1
    assert json.loads((folder / "r.json").read_text())["findings"][0]["rank"] == 0
    assert main([*words, "--json", "ddp_summed.rank1.opscope"]) == 2
    assert "would overwrite it" in capsys.readouterr().err


def test_data_and_tensor_parallelism_at_once_are_clean(folder, capture_ranks, tmp_path):
    report = compare(folder / "plain.opscope", capture_ranks(tmp_path, 4, "both_ways") / "both_ways.opscope")
    assert (report.findings, report.complete) == ([], True), report
