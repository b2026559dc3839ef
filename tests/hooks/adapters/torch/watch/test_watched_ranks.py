"""Two real ranks under a watch. A deadlock shows as the test's timeout."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
FAULTS = {"ddp": "loss", "ddp_joined": "backward", "fsdp": "module", "fsdp_backward": "backward"}
OTHERS = "ddp_unchanged", "fsdp_unchanged", "lone_spike", "fsdp_one_watch"


@pytest.fixture(scope="module")
def result(programs, tmp_path_factory):
    """`result(name)` gives rank 0's report, and whether both ranks' weights are as they should be."""
    folder = tmp_path_factory.mktemp("ranks")
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2"}
    command = [sys.executable, programs / "watched_ranks.py", folder]
    ranks = [subprocess.Popen([*command, n, *FAULTS, *OTHERS], env={**environment, "RANK": n}) for n in "01"]
    try:
        assert [rank.wait(500) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()

    def read(name):
        is_sound = all(json.loads((folder / f"{name}.{n}.sound").read_text()) for n in "01")
        return json.loads((folder / f"{name}.0.json").read_text()), is_sound

    return read


@pytest.mark.parametrize("name", FAULTS)
def test_the_rank_that_made_the_nan_is_named_and_every_rank_stops_in_time(result, runs, name):
    report, is_sound = result(name)
    found = [(each["rank"], each["step"], each["line"]) for each in report["findings"]]
    assert found == [(1, runs.BAD_STEP, runs.line_of(FAULTS[name]))] and is_sound, report["findings"]
    assert any(f"step_3_rank{'*' if 'fsdp' in name else 1}." in note for note in report["notes"])


@pytest.mark.parametrize("name", ["ddp_unchanged", "fsdp_unchanged"])
def test_audits_leave_every_rank_bit_for_bit_as_it_was(result, name):
    report, is_sound = result(name)
    assert is_sound and report["counts"]["audits"] == 2 and not report["findings"], report["findings"]


def test_sharded_norms_are_those_of_the_whole_model(result):
    [(replicated, _), (sharded, _)] = result("ddp_unchanged"), result("fsdp_unchanged")
    assert sharded["norms"]["gradient_norm"][0] == pytest.approx(
        replicated["norms"]["gradient_norm"][0], 1e-3
    )


@pytest.mark.parametrize("name", ["lone_spike", "fsdp_one_watch"])
def test_a_replay_that_the_other_rank_does_not_join_is_given_up(result, name):
    report, is_sound = result(name)
    assert is_sound and not report["complete"] and not report["findings"]
    assert any("did not replay it too" in gap["what"] for gap in report["unseen"])
