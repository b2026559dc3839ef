"""One job of two ranks audits the steps of programs/ranked_steps.py, one after another."""

import json

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

CORRECT = [
    *(
        f"{split}{dtype}"
        for split in ("data_parallel", "fully_sharded", "tensor_parallel")
        for dtype in ("", "_bfloat16")
    ),
    "tensor_parallel_autocast",
    "new_memory_is_nan",
    "new_memory_is_inf",
    "sharded_and_compiled",
    "averaged_by_hand",
    "every_collective",
    *(f"quick_{name}" for name in ("fully_sharded", "tensor_parallel", "every_collective")),
]
FAULTY = {
    "wrong_gelu": [("wrong", "gelu", 0, [0, 1])],
    "wrong_gelu_on_rank_1": [("wrong", "gelu", 1, [1])],
    "quick_wrong_gelu_on_rank_1": [("wrong", "gelu", 1, [1])],
    "coarse_all_reduce": [("wrong", "all_reduce", 0, [0, 1])],
    "python_back_end": [("wrong", "all_reduce", 0, [0, 1]), ("wrong", "all_gather", 0, [0, 1])],
    "sum_overflows": [("nonfinite", "all_reduce", 0, [0, 1])],
}
DRIFTING = {
    "one_rank_edits_a_gradient": ("module.head.bias", 1, "were the same before this step"),
    "one_gradient_is_not_averaged": ("block.norm.weight", 0, "were the same before this step"),
    "weights_are_never_broadcast": ("embed.weight", 0, "already differed"),
}
PARTLY_JUDGED = ["pipeline", "crossed_collectives", "backward_communicates"]


@pytest.fixture(scope="module")
def report(torchrun, programs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    done = torchrun(folder, programs / "audit_ranks.py", folder, *CORRECT, *FAULTY, *DRIFTING, *PARTLY_JUDGED)
    assert done.returncode == 0, done.stderr

    def read(name):
        first, second = (json.loads((folder / f"{name}.rank{rank}.json").read_text()) for rank in range(2))
        assert first == second
        return first

    return read


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_job_is_clean_and_complete(report, name):
    assert report(name)["findings"] == []
    assert report(name)["complete"]
    assert [note for note in report(name)["notes"] if not note.startswith("Autocast")] == []


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_one_finding_with_the_ranks_that_have_it(report, name):
    assert [(f["kind"], f["op"], f["rank"], f["ranks"]) for f in report(name)["findings"]] == FAULTY[name]


@pytest.mark.parametrize("name", DRIFTING)
def test_replicas_that_part_are_named_with_the_step(report, name):
    (finding,) = report(name)["findings"]
    parameter, step, words = DRIFTING[name]
    assert (finding["kind"], finding["record"], finding["step"]) == ("drifted", parameter, step)
    assert words in finding["message"]


@pytest.mark.parametrize("name", PARTLY_JUDGED)
def test_what_cannot_be_judged_holds_up_no_rank_and_leaves_the_report_incomplete(report, name):
    assert report(name)["findings"] == []
    assert not report(name)["complete"]
