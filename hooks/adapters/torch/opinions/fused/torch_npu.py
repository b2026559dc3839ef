"""`torch_npu`'s fused ops. Parameters have the names and the order of Ascend's documentation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from opscope.hooks.adapters.torch.opinions.fused import maths

_UNLIMITED = 2**31 - 1
_FROM_START, _FROM_END, _BAND = 2, 3, 4  # Values of `sparse_mode` that replace the mask. 0 and 1 use it.


def rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    scale = maths.reciprocal_rms(self, gamma.ndim, epsilon)
    return self * scale * gamma, scale


def gemma_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    return rms_norm(self, 1 + gamma, epsilon)


def add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, ...]:
    total = x1 + x2
    return *rms_norm(total, gamma, epsilon), total


def rotary_mul(
    input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Any = None
) -> Tensor:
    maths.require_unused(rotary_mode=rotary_mode not in ("half", "interleave"), rotate=rotate)
    return input * r1 + maths.quarter_turn(input, rotary_mode == "interleave") * r2


def swiglu(input: Tensor, dim: int = -1) -> Tensor:
    gate, value = input.chunk(2, dim)
    return silu(gate) * value


def fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _UNLIMITED,
    next_tockens: int = _UNLIMITED,
    inner_precise: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] = (),
    actual_seq_kvlen: Sequence[int] = (),
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    **newer: Any,
) -> Tensor:
    maths.require_unused(pse=pse, padding_mask=padding_mask, keep_prob=keep_prob != 1, prefix=prefix, **newer)
    maths.require_unused(sparse_mode=sparse_mode > _BAND)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        lags = maths.lags(q.shape[-2], k.shape[-2], from_end=sparse_mode != _FROM_START)
        if atten_mask is None:
            hidden = torch.zeros_like(lags, dtype=torch.bool)
        elif sparse_mode in (_FROM_START, _FROM_END):
            hidden = lags < 0
        elif sparse_mode == _BAND:
            hidden = (lags > pre_tockens) | (lags < -next_tockens)
        else:
            hidden = atten_mask[..., : q.shape[-2], : k.shape[-2]].bool()
        maths.require_unused(**{"a query whose keys are all masked": bool(hidden.all(-1).any())})
        return maths.attention(q, k, v, lambda products: products * scale, hidden)

    layout = input_layout.upper()
    if layout == "TND":
        maths.require_unused(**{"unused rows": actual_seq_qlen[-1] != len(query)})
        q, k, v = (each.transpose(0, 1) for each in (query, key, value))
        pairs = zip(maths.spans(actual_seq_qlen), maths.spans(actual_seq_kvlen), strict=True)
        return torch.cat([attend(q[:, i], k[:, j], v[:, j]) for i, j in pairs], 1).transpose(0, 1)
    if "H" in layout:
        key_heads = key.shape[-1] * head_num // query.shape[-1]
        query = query.unflatten(-1, (head_num, -1))
        key, value = (each.unflatten(-1, (key_heads, -1)) for each in (key, value))
    axes = layout.replace("H", "ND")
    result = attend(*(torch.einsum(f"{axes}->BNSD", each) for each in (query, key, value)))
    result = torch.einsum(f"BNSD->{axes}", result)
    return result.flatten(-2) if "H" in layout else result
