from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from opscope.hooks.adapters.torch.replayer import ADAPTER
from opscope.hooks.auditing.accuracy.allowance import allowance_for
from opscope.hooks.auditing.accuracy.errors import errors_of
from opscope.hooks.auditing.accuracy.pair import paired
from opscope.hooks.auditing.accuracy.partial_sums import partial_sums
from opscope.hooks.auditing.accuracy.precision import working_eps
from opscope.hooks.auditing.judge import judge
from opscope.hooks.auditing.large.screening import product_in_float32, screened
from opscope.hooks.auditing.opinions.replayed import replay_wide
from opscope.hooks.ops.call import Results

BF16 = torch.bfloat16


@pytest.mark.parametrize(("depth", "offset"), [(16, 0), (256, 0), (8192, 0), (8192, 3)])
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_the_error_of_float32_products_is_nothing_beside_an_allowance(calls_of, dtype, depth, offset):
    x, weight = torch.randn(64, depth) + offset, torch.randn(64, depth) / depth**0.5
    call, got = calls_of(F.linear, x.to(dtype), weight.to(dtype), torch.randn(64).to(dtype))[0]
    with ADAPTER.with_float32_products():
        rough = product_in_float32(call)
    exact = replay_wide(ADAPTER.resolve(call), call)
    [pair], [between], traits = paired(call, got, exact), paired(call, rough, exact), ADAPTER.traits(call)
    allowance = allowance_for(call, pair, traits, working_eps(call, got, traits))
    [scale] = next(partial_sums(call, traits, partial(replay_wide, ADAPTER.resolve(call)), [pair])).values()
    assert 0 < errors_of(between, allowance, scale.rows).highest < 0.01


def test_a_fault_is_described_from_the_float64_replay(calls_of):
    call, got = calls_of(F.linear, torch.randn(256, 256).to(BF16), torch.randn(64, 256).to(BF16))[0]
    assert screened(call, got, ADAPTER.traits(call), ()).score == pytest.approx(
        judge(call, got).score, abs=0.05
    )
    wrong = Results([(got.outputs[0].astype(float) * 1.01).astype(got.outputs[0].dtype)])
    found, expected = screened(call, wrong, ADAPTER.traits(call), ()).fault, judge(call, wrong).fault
    assert (found.message, found.worst) == (expected.message, expected.worst)


def test_a_product_that_underflows_in_float32_too_is_still_seen_to(calls_of):
    call, got = calls_of(torch.mm, *(torch.full((256, 256), 1e-25, dtype=BF16) for _ in range(2)))[0]
    assert screened(call, got, ADAPTER.traits(call), ()).precision_loss.rule == "underflow"


def test_attention_with_a_finite_mask_is_not_replayed_in_float32(calls_of):
    def replayed(masked):
        mask = torch.full((9, 9), masked, dtype=BF16).triu(1)
        operands = [torch.randn(1, 2, 9, 8).to(BF16) for _ in range(3)]
        call, _ = calls_of(lambda *each: F.scaled_dot_product_attention(*each, mask), *operands)[0]
        with ADAPTER.with_float32_products():
            return replay_wide(ADAPTER.resolve(call), call).outputs[0]

    result = replayed(-torch.inf)
    assert np.array_equal(result, result.astype(np.float32))
    with pytest.raises(FloatingPointError, match="finite mask"):
        replayed(-1e9)
