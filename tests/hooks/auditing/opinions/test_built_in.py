"""Bugs that the float64 replay shares with the device."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from opscope.hooks.auditing.opinions.review import Review
from opscope.hooks.ops.arguments import TensorSlot
from opscope.hooks.ops.call import OpCall, Results

in_2_13 = pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="it is a bug of PyTorch 2.13")


def reviewed(review, function, *inputs, backward=False):
    """Judges in this process, where a replaced kernel is the reference's too."""
    template = tuple(TensorSlot(n, "torch") for n in range(len(inputs))), {}
    output = function(*(x.requires_grad_(backward) for x in inputs))
    weight = torch.linspace(-1, 2, output.numel()).view(output.shape)
    got = torch.autograd.grad(output, inputs, weight) if backward else [output]
    call = OpCall(
        "torch",
        function.__name__,
        f"torch.{'' if function is torch.bmm else 'nn.functional.'}{function.__name__}",
        template,
        [x.detach().numpy() for x in inputs],
        [backward] * len(inputs),
        [weight.numpy()] if backward else None,
        ["float32"],
    )
    return review.judge(call, Results([each.numpy() for each in got]), None, (), None, ()).fault


def test_a_backward_formula_that_is_wrong_in_every_dtype(replace_kernel):
    x = torch.linspace(-2, 2, 24)
    assert reviewed(Review(), F.silu, x, backward=True) is None
    replace_kernel("silu_backward", lambda real, g, x: real(g, x) * 1.001)
    fault = reviewed(Review(), F.silu, x, backward=True)
    assert "finite differences" in fault.message
    assert fault.worst.got / fault.worst.expected == pytest.approx(1.001, abs=1e-5)


def test_a_fused_kernel_that_is_wrong_in_every_dtype(replace_kernel):
    x = torch.linspace(-2, 2, 24)
    assert reviewed(Review(), F.gelu, x) is None
    replace_kernel("gelu", lambda real, x, **_: real(x, approximate="tanh"))
    assert "definition" in reviewed(Review(), F.gelu, x).message


def test_a_kernel_that_misreads_a_layout_in_every_dtype(replace_kernel):
    replace_kernel("bmm", lambda real, a, b: real(a.as_strided(a.shape, (16, 4, 1)), b))
    a, b = torch.randn(2, 2, 4, 4)
    review = Review()
    assert reviewed(review, torch.bmm, a, b) is None
    assert reviewed(review, torch.bmm, a.mT, b).kind == "wrong"


def test_each_kind_of_call_costs_its_extra_replays_once(replace_kernel):
    replays = []
    replace_kernel("silu", lambda real, x: replays.append(x.dtype) or real(x))
    review, counts = Review(), []
    for x in (torch.rand(9) + 1, torch.rand(17) + 2, -torch.rand(9), torch.rand(3, 3) + 1):
        replays.clear()
        assert reviewed(review, F.silu, x, backward=True) is None
        counts.append(replays.count(torch.float64))
    assert counts[0] == counts[2] == counts[3] > counts[1] == 1


@in_2_13
def test_the_gradient_of_ldexp_with_negative_integers(audit):
    def step():
        for exponents in (torch.arange(1, 7), torch.arange(-6, 0)):
            torch.ldexp(torch.linspace(-1, 1, 6).requires_grad_(), exponents).sum().backward()

    [finding] = audit(step).findings
    assert (finding.record, finding.worst.got) == ("ldexp.1.backward", 0)
    assert finding.worst.expected == pytest.approx(2.0 ** (finding.worst.index[0] - 6))


@in_2_13
def test_attention_that_loses_a_nan_after_a_call_without_one(audit):
    def step():
        q, k, v = torch.randn(3, 1, 1, 4, 8)
        F.scaled_dot_product_attention(q, k, v)
        q[0, 0, 2] = math.nan
        F.scaled_dot_product_attention(q, k, v)

    [finding] = audit(step).findings
    assert finding.record == "scaled_dot_product_attention.1.forward"
    assert (finding.worst.index[2], np.isnan(finding.worst.expected)) == (2, True)


@pytest.mark.parametrize("size", [2, 64])
def test_an_operand_that_is_also_the_destination(audit, size):
    def step():
        a, b = torch.rand(size, size), torch.rand(size, size)
        b.mul_(b), b.addcmul_(b, b), torch.add(b, b, out=b), torch._foreach_mul_([b, b], 0.5)
        b.addmm_(a, a), torch.mm(a, a, out=a)

    [finding] = audit(step).findings
    assert finding.op == "mm"
    assert finding.worst or size == 2  # A kernel may hold a small matrix in its registers.


def test_kinks_ties_masks_and_gradients_that_differ_on_purpose_pass(audit):
    def step():
        x = torch.randn(6, 6).mul(2).round().requires_grad_()
        ids, lengths = torch.tensor([[0, 1, 1, 2]]), torch.tensor([4])
        results = [
            *(x.abs(), x.relu(), x.clamp(-1, 1), x.amax(1), x.median(), x.quantile(0.3), x.sort().values),
            *(
                x.prod(1),
                x.cumprod(1),
                x.sign(),
                x % 1,
                torch.maximum(x, x.T),
                (x * 0).norm(),
                x.exp().sqrt(),
            ),
            *(F.embedding(ids, x, padding_idx=1), F.embedding(ids, x, scale_grad_by_freq=True)),
            F.ctc_loss(x.log_softmax(1)[:, None], ids + 1, lengths + 2, lengths),
            torch.fake_quantize_per_tensor_affine(x / 3, 0.1, 0, -8, 7),
            torch.linalg.cholesky(x @ x.T + torch.eye(6)),
            x.masked_fill(torch.ones(6, 6).triu(1) > 0, -math.inf).softmax(1),
            F.interpolate(x[None, None], scale_factor=1.3),
        ]
        torch.autograd.backward(results, [torch.randn_like(result) for result in results])

    assert audit(step).findings == []


def test_masks_neither_move_in_a_finite_difference_nor_set_its_step(audit):
    def step():
        scores = torch.randn(8, 40).index_fill(1, torch.arange(10, 40), torch.finfo().min)
        scores[3, 4], scores[5] = 0, torch.finfo().min
        scores.requires_grad_().softmax(-1).backward(torch.randn(8, 40))

    assert audit(step).findings == []
