from unittest import mock

import pytest
import torch

from opscope.hooks.auditing.engine import auditing
from opscope.hooks.auditing.judgement import Judgement, Manner
from opscope.hooks.auditing.large import block_review, screening
from opscope.hooks.auditing.reference.process import REFERENCE
from opscope.hooks.recording.filters import Filters


@pytest.fixture
def calls_of():
    """Gives the forward call of a function of tensors, and its backward one, each with its results."""
    torch.manual_seed(0)

    def record(function, *tensors):
        calls = []

        def keep(call, got, *_, **__):
            calls.append((call, got))
            return Judgement(0.0)

        with mock.patch.multiple(REFERENCE, judge=keep, warm_up=mock.DEFAULT), auditing(id, Filters(), {}):
            result = function(*(each.requires_grad_(each.is_floating_point()) for each in tensors))
            if result.requires_grad:
                result.backward(torch.randn_like(result))
        return calls

    return record


@pytest.fixture
def in_blocks(monkeypatch):
    """Judges as the reference process does, with every size divided by 256."""
    for name in ("BLOCK", "_SMALL", "LARGEST_AT_ONCE", "_FOR_A_FORMULA", "_LARGEST_FOR_A_QUICK_OPINION"):
        monkeypatch.setattr(block_review, name, getattr(block_review, name) // 256)
    monkeypatch.setattr(screening, "_SMALLEST", 256)
    return lambda call, got, manner=Manner.IN_BLOCKS: block_review.BlockReview().judge(
        call, got, None, (), None, (), manner
    )
