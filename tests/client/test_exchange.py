import pytest
import torch.distributed as dist

from opscope.client import exchange
from opscope.hooks.auditing.results import Outcome
from opscope.hooks.frameworks.distributed import Membership


@pytest.fixture
def ranks():
    store, ends = dist.HashStore(), [exchange.Exchange("test") for _ in range(2)]
    for rank, end in enumerate(ends):
        end.membership = Membership(rank, 2, store)
    return ends


def test_an_outcome_that_was_handed_over_arrives_whole_after_its_rank_has_left(ranks):
    large = Outcome(notes=["x" * 9_000_000])
    assert ranks[1].hand_over(large, "it raised", 0)
    assert ranks[0].trade(Outcome(), None, [0, 1]) == {0: (Outcome(), ""), 1: (large, "it raised")}


def test_a_rank_that_comes_too_late_learns_that_nobody_reports_for_it(ranks, monkeypatch):
    monkeypatch.setattr(exchange, "_START_SECONDS", 0.05)
    assert [*ranks[0].trade(Outcome(), None, [0, 1])] == [0]
    assert not ranks[1].hand_over(Outcome(), "", 0)
