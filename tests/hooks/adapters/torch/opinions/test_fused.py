"""The shipped references, against stand-ins that PyTorch's own ops compute. No real fused op runs here."""

import pytest
import torch
import torch.nn.functional as F

from opscope.client import audit
from opscope.hooks.adapters.torch.opinions.fused import flash_attn, torch_npu
from opscope.hooks.frameworks.replayer import NoReference

close = torch.testing.assert_close


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def attend(q, k, v, mask=None, **options):
    """For [batch, length, heads, features]."""
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options).transpose(1, 2)


def band(queries, keys, before, after):
    """Counted from the last query and key."""
    return (
        torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries + after).triu(keys - queries - before)
    )


def turned(x, angles, interleaved):
    pairs = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    z = torch.complex(*pairs) * (1j * angles).exp()
    return torch.view_as_real(z).flatten(-2) if interleaved else torch.cat([z.real, z.imag], -1)


def test_norms_and_swiglu():
    x, y, weight, bias = randn(3, 5, 8), randn(3, 5, 8), randn(8), randn(8)
    close(torch_npu.rms_norm(x, y[0], 0.1)[0], F.rms_norm(x, (5, 8), y[0], 0.1))
    close(torch_npu.gemma_rms_norm(x, weight)[0], F.rms_norm(x, (8,), weight + 1, 1e-6))
    close(torch_npu.add_rms_norm(x, y, weight)[::2], (F.rms_norm(x + y, (8,), weight, 1e-6), x + y))
    close(
        flash_attn.norm(x, weight, bias, y, 0.1, True), (F.layer_norm(x + y, (8,), weight, bias, 0.1), x + y)
    )
    close(flash_attn.norm(x, weight, None, is_rms_norm=True, x1=None), F.rms_norm(x, (8,), weight, 1e-6))
    close(torch_npu.swiglu(torch.cat([x, y], 1), 1), F.glu(torch.cat([x * y, x], 1), 1))
    close(flash_attn.swiglu(x, y), F.glu(torch.cat([x * y, x], 1), 1))


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embeddings_are_complex_products(interleaved):
    x, angles = randn(2, 5, 3, 8), randn(9, 4)
    wide = (angles.repeat_interleave(2, -1) if interleaved else angles.tile(2))[None, :5, None]
    mode = "interleave" if interleaved else "half"
    close(torch_npu.rotary_mul(x, wide.cos(), wide.sin(), mode), turned(x, angles[:5, None], interleaved))
    partly = flash_attn.rotary(x, angles[:, :2].cos(), angles[:, :2].sin(), interleaved, seqlen_offsets=3)
    close(partly, torch.cat([turned(x[..., :4], angles[3:8, None, :2], interleaved), x[..., 4:]], -1))


def test_ascends_attention_in_each_layout_and_mask_mode():
    q, k, v = randn(2, 5, 4, 8), randn(2, 7, 2, 8), randn(2, 7, 2, 8)
    compressed, keep = torch.ones(16, 16).triu(1).bool(), band(5, 7, 3, 1)
    layouts = {
        "BSND": lambda x: x,
        "BNSD": lambda x: x.transpose(1, 2),
        "BSH": lambda x: x.flatten(2),
        "SBH": lambda x: x.flatten(2).transpose(0, 1),
        "TND": lambda x: x.flatten(0, 1),
    }
    modes = [
        ({}, None),
        ({"atten_mask": ~keep}, keep),
        ({"atten_mask": compressed, "sparse_mode": 2}, band(5, 7, 9, -2)),
        ({"atten_mask": compressed, "sparse_mode": 3}, band(5, 7, 9, 0)),
        ({"atten_mask": compressed, "sparse_mode": 4, "pre_tockens": 3, "next_tockens": 1}, keep),
    ]
    lengths = {"actual_seq_qlen": [5, 10], "actual_seq_kvlen": [7, 14]}
    for layout, laid in layouts.items():
        for options, mask in modes:
            got = torch_npu.fusion_attention(
                *map(laid, (q, k, v)), 4, layout, scale=0.3, **options, **lengths
            )
            close(got, laid(attend(q, k, v, mask, scale=0.3)))
    with pytest.raises(NoReference, match="keep_prob"):
        torch_npu.fusion_attention(q, k, v, 4, "BSND", keep_prob=0.9)


def test_flash_attention_in_each_form():
    q, kv, slopes = randn(2, 5, 4, 8), randn(2, 7, 2, 2, 8), randn(4).abs()
    k, v = kv.unbind(2)
    close(flash_attn.attention(q=q, kv=kv, causal=True), attend(q, k, v, band(5, 7, 9, 0)))
    close(flash_attn.attention(q=q, k=k, v=v, window_size=(2, 1)), attend(q, k, v, band(5, 7, 2, 1)))
    bias = -slopes[:, None, None] * (torch.arange(2, 7)[:, None] - torch.arange(7)).abs()
    close(flash_attn.attention(q=q, kv=kv, alibi_slopes=slopes), attend(q, k, v, bias))
    packed = flash_attn.attention(
        qkv=torch.stack([q] * 3, 2).flatten(0, 1), cu_seqlens=torch.tensor([0, 5, 10])
    )
    close(packed, attend(q, q, q).flatten(0, 1))
    assert not flash_attn.attention(q=k, k=k[:, :2], v=v[:, :2], causal=True)[:, :5].any()


@pytest.mark.parametrize(("error", "blamed"), [(1, []), (1.001, ["npu_rms_norm", "npu_fusion_attention"])])
def test_a_vendors_op_is_judged_with_no_reference_given(error, blamed):
    def rms_norm(x, gamma, epsilon=1e-6):
        return F.rms_norm(x, gamma.shape, gamma, epsilon) * error, (
            x.square().mean(-1, True) + epsilon
        ).rsqrt()

    with torch.library._scoped_library("npu", "FRAGMENT") as library:
        library.define("npu_rms_norm(Tensor x, Tensor gamma, float epsilon=1e-6) -> (Tensor, Tensor)")
        library.define(
            "npu_fusion_attention(Tensor q, Tensor k, Tensor v, int n, str layout) -> (Tensor, Tensor, int)"
        )
        library.impl("npu_rms_norm", rms_norm, "CompositeImplicitAutograd")
        attention = lambda q, k, v, *_: (attend(q, k, v, scale=error), torch.zeros(8), 0)  # noqa: E731
        library.impl("npu_fusion_attention", attention, "CompositeImplicitAutograd")
        x = torch.randn(2, 5, 4, 8, requires_grad=True)
        with audit() as report:
            y = torch.ops.npu.npu_rms_norm(x, torch.full((8,), 0.5))[0]
            torch.ops.npu.npu_fusion_attention(y, y * 2, y * 3, 4, "BSND")[0].sin().sum().backward()
    assert ([finding.op for finding in report.findings], report.unchecked) == (blamed, [])


def test_an_option_with_no_formula_leaves_the_backward_to_its_own_forward():
    class FlashAttnFunc(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v, causal, new_option):
            with torch.enable_grad():
                ctx.inputs = [each.detach().requires_grad_() for each in (q, k, v)]
                ctx.result = attend(*ctx.inputs, is_causal=causal) * (1 + new_option)
            return ctx.result.detach()

        @staticmethod
        def backward(ctx, gradient):
            return *torch.autograd.grad(ctx.result, ctx.inputs, gradient), None, None

    FlashAttnFunc.__module__, FlashAttnFunc.__qualname__ = "flash_attn.flash_attn_interface", "FlashAttnFunc"
    inputs = [torch.randn(2, 5, 4, 8, requires_grad=True) for _ in range(3)]
    with audit(ops="FlashAttnFunc") as report:
        for new_option in (0, 1):
            FlashAttnFunc.apply(*inputs, True, new_option).sin().sum().backward()
    assert report.findings == []
    [unchecked] = report.unchecked
    assert (unchecked.record, "new_option" in unchecked.detail) == ("FlashAttnFunc.1.forward", True)
