import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import randint, randn

from opscope.hooks.adapters.torch.axes import _RULES
from opscope.hooks.adapters.torch.replayer import ADAPTER
from opscope.hooks.auditing.judge import judge
from opscope.hooks.auditing.judgement import Manner
from opscope.hooks.auditing.large.block_review import BlockReview
from opscope.hooks.auditing.opinions.replayed import replay_wide
from opscope.hooks.ops.call import Results
from opscope.hooks.ops.traits import traits_of

BF16 = torch.bfloat16
attention = F.scaled_dot_product_attention
OPS = {
    "broadcast": lambda: (torch.mul, randn(3, 7, 1, 10), randn(5, 10)),
    "transposed": lambda: (F.silu, randn(33, 29).T),
    "cast": lambda: (torch.Tensor.double, randn(33, 29)),
    "where": lambda: (torch.where, randn(33, 1) > 0, randn(33, 29), randn(29)),
    "masked_fill": lambda: (lambda x, mask: x.masked_fill(mask, -9), randn(5, 9, 9), randn(9, 9) > 0),
    "softmax": lambda: (lambda x: x.softmax(1), randn(9, 7, 13)),
    "cumsum": lambda: (lambda x: x.cumsum(dim=-2), randn(9, 7, 13)),
    "sum": lambda: (lambda x: x.sum((0, 2)), randn(3, 37, 5)),
    "mean": lambda: (lambda x: x.mean(-1, keepdim=True), randn(9, 7, 13)),
    "layer_norm": lambda: (lambda x, w: F.layer_norm(x, (13,), w), randn(9, 7, 13), randn(13)),
    "conv2d": lambda: (F.conv2d, randn(6, 2, 7, 7), randn(3, 2, 3, 3), randn(3)),
    "group_norm": lambda: (lambda x: F.group_norm(x, 2), randn(6, 4, 5, 5)),
    "batch_norm": lambda: (
        lambda x, w: F.batch_norm(x, None, None, w, training=True),
        randn(4, 9, 17),
        randn(9),
    ),
    "linear": lambda: (F.linear, randn(3, 11, 19), randn(23, 19), randn(23)),
    "matmul": lambda: (torch.matmul, randn(3, 1, 11, 19), randn(2, 19, 7)),
    "addmm": lambda: (torch.addmm, randn(23), randn(17, 19), randn(19, 23)),
    "baddbmm": lambda: (torch.baddbmm, randn(4, 1, 7), randn(4, 11, 19), randn(4, 19, 7)),
    "attention": lambda: (
        attention,
        randn(2, 4, 9, 8),
        randn(2, 4, 7, 8),
        randn(2, 4, 7, 8),
        randn(2, 1, 9, 7),
    ),
    "grouped heads": lambda: (
        lambda *operands: attention(*operands, is_causal=True, enable_gqa=True),
        *(randn(2, heads, 9, 8) for heads in (6, 3, 3)),
    ),
    "embedding": lambda: (F.embedding, randint(11, (3, 9)), randn(11, 40)),
    "cross_entropy": lambda: (
        lambda x, y: F.cross_entropy(x, y, ignore_index=2),
        randn(37, 5),
        randint(5, (37,)),
    ),
}


def computing(calls):
    return [(call, got) for call, got in calls if not call.op.startswith("randn")]


def with_wrong_element(got, position, index):
    outputs = [each if each is None else each.copy() for each in got.outputs]
    outputs[position][index] += 1 + abs(outputs[position][index]) / 8
    return Results(outputs)


def check_blocks(call, got, size):
    """Gives how many blocks there are."""
    axes, function = ADAPTER.axes(call), ADAPTER.resolve(call)
    if axes is None or not axes.fit(call, got):
        return 0
    whole = replay_wide(function, call)
    covered = Results([each if each is None else np.zeros(each.shape) for each in got.outputs])
    gradients = [each is not None for each in got.outputs] if call.backward else None
    blocks = [block for division in axes.divisions(size, gradients) for block in division]
    for block in blocks:
        own = replay_wide(function, block.call(call)).outputs
        for ours, expected, count in zip(
            own, block.results(whole).outputs, block.results(covered).outputs, strict=True
        ):
            if count is not None and expected is not None:
                np.testing.assert_allclose(ours, expected, rtol=1e-9, atol=1e-9, err_msg=repr(call.template))
            if count is not None:
                count += 1
    assert all(count is None or count.all() for count in covered.outputs)
    return len(blocks)


@pytest.mark.parametrize("case", OPS.values(), ids=OPS)
def test_blocks_cover_every_result_and_replay_as_the_whole_does(calls_of, case):
    assert max(check_blocks(call, got, 64) for call, got in computing(calls_of(*case()))) > 3


@pytest.mark.slow
def test_so_do_those_of_the_calls_in_pytorchs_own_tests(calls_of):
    from opscope.hooks.adapters.torch.samples import database

    def run(entry, sample):
        results = entry(sample.input, *sample.args, **sample.kwargs)
        return results[0] if isinstance(results, tuple | list) else results

    cut = set()
    for entry in database():
        name = entry.name.rpartition(".")[2]
        if name not in _RULES and not (traits_of(name).pointwise and not traits_of(name).moves):
            continue
        if not entry.supports_dtype(torch.float32, "cpu"):
            continue
        samples = list(entry.sample_inputs("cpu", torch.float32, requires_grad=entry.supports_autograd))
        for sample in samples[:: 1 + len(samples) // (24 if name in _RULES else 4)]:
            if not sample.kwargs.get("dropout_p") and not sample.kwargs.get("sparse"):
                for call, got in computing(calls_of(partial(run, entry, sample))):
                    size = max(array.size for array in call.inputs) // 4 if call.inputs else 1
                    if check_blocks(call, got, size) > 1:
                        cut.add(name)
    assert len(cut) > 100


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize("index", [(0, 0), (77, 50), (-1, -1)], ids=str)
def test_one_wrong_element_in_any_block_gives_the_finding_of_the_whole(calls_of, in_blocks, dtype, index):
    for call, got in computing(calls_of(F.linear, randn(130, 90).to(dtype), randn(110, 90).to(dtype))):
        assert in_blocks(call, got).score < 1
        wrong = with_wrong_element(got, -1, index)
        found, expected = in_blocks(call, wrong).fault, judge(call, wrong).fault
        assert (found.message, found.worst) == (expected.message, expected.worst)
        assert found.evidence.expected.shape == wrong.outputs[-1].shape


def test_a_fault_in_a_huge_call_is_placed_in_the_whole_tensor(calls_of, in_blocks):
    [(call, got), _] = computing(calls_of(torch.sin, randn(300, 256)))
    fault = in_blocks(call, with_wrong_element(got, 0, (201, 17))).fault
    assert (fault.worst.index, fault.evidence) == ((201, 17), None)
    assert fault.worst.expected == pytest.approx(np.sin(call.inputs[0][201, 17]))
    assert fault.message.startswith("in the block [196:206, 0:256], output 0 is outside")


def test_a_nan_in_a_huge_call_comes_before_an_inf_in_an_earlier_block(calls_of, in_blocks):
    x = torch.ones(300, 256)
    x[3, 4], x[280, 5] = 0, -1
    [(call, got), _] = computing(calls_of(torch.log, x))
    judgement = in_blocks(call, got, Manner.AT_ONCE)
    assert (judgement.fault, judgement.nonfinite.worst.index) == (None, (280, 5))


@pytest.mark.parametrize("rows", [100, 300], ids=["large", "huge"])
def test_lost_precision_is_reported_if_it_is_in_most_of_a_tensor_and_not_in_a_few_blocks(
    calls_of, in_blocks, rows
):
    def loss(tiny_rows):
        x = torch.ones(rows, 256)
        x[:tiny_rows] = 1e-12
        return in_blocks(*computing(calls_of(torch.Tensor.half, x))[0]).precision_loss

    assert (loss(rows).rule, loss(40)) == ("underflow", None)


@pytest.mark.parametrize("options", [{}, {"reduction": "sum"}, {"ignore_index": 2, "label_smoothing": 0.1}])
def test_a_loss_is_replayed_as_the_sum_of_its_blocks(calls_of, in_blocks, monkeypatch, options):
    call, got = calls_of(partial(F.cross_entropy, **options), randn(2000, 50), randint(5, (2000,)))[0]
    wrong = Results([np.asarray(got.outputs[0] * np.float32(1.001))])
    assert in_blocks(call, wrong).fault.worst.expected == pytest.approx(
        judge(call, wrong).fault.worst.expected
    )
    monkeypatch.setattr("opscope.hooks.auditing.judge.widened", None)  # Nothing widens the whole.
    assert in_blocks(call, got).score < 1


def test_a_result_of_the_wrong_shape_is_wrong(calls_of, in_blocks):
    [(call, got), _] = computing(calls_of(torch.sin, randn(100, 100)))
    assert "has shape [99, 100]" in in_blocks(call, Results([got.outputs[0][1:]])).fault.message


@pytest.mark.parametrize("manner", [Manner.IN_BLOCKS, Manner.QUICKLY])
def test_a_formula_that_the_replay_shares_is_still_found_wrong(calls_of, in_blocks, replace_kernel, manner):
    replace_kernel("silu_backward", lambda real, *args: real(*args) * 1.01)
    [_, (call, got)] = computing(calls_of(F.silu, randn(100, 100)))
    assert "wrong in float64 too" in in_blocks(call, got, manner).fault.message


def test_a_large_softmax_is_judged_in_less_memory_than_its_tensors_take(calls_of, monkeypatch):
    monkeypatch.setattr("opscope.hooks.auditing.large.block_review.BLOCK", 1 << 15)
    monkeypatch.setattr("opscope.hooks.auditing.large.block_review._SMALL", 1 << 11)
    call, got = computing(calls_of(lambda x: x.softmax(-1), randn(1024, 1024).to(BF16)))[0]
    review = BlockReview()
    review.judge(call, got, None, (), None, (), Manner.IN_BLOCKS)  # Imports what it needs.
    tracemalloc.start()
    try:
        assert review.judge(call, got, None, (), None, (), Manner.IN_BLOCKS).score < 1
        assert tracemalloc.get_traced_memory()[1] < 2 * got.outputs[0].nbytes
    finally:
        tracemalloc.stop()
