"""flash-attn's autograd functions. Their positions change between releases, so arguments come by name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from opscope.hooks.adapters.torch.opinions.fused import maths

_NO_EFFECT_ON_VALUES = frozenset(
    """
    deterministic is_grad_enabled return_softmax max_seqlen max_seqlen_q max_seqlen_k residual_in_fp32
    out_dtype
    """.split()  # noqa: SIM905
)


def attention(**arguments: Any) -> Tensor:
    """Serves the separate, the packed and the variable-length forms."""
    if "qkv" in arguments:
        q, k, v = arguments.pop("qkv").unbind(-3)
    elif "kv" in arguments:
        q, (k, v) = arguments.pop("q"), arguments.pop("kv").unbind(-3)
    else:
        q, k, v = (arguments.pop(name) for name in "qkv")
    shared = arguments.pop("cu_seqlens", None)
    query_ends, key_ends = (arguments.pop(f"cu_seqlens_{side}", shared) for side in "qk")
    slopes = arguments.pop("alibi_slopes", None)
    if query_ends is None:
        return _attend(q, k, v, slopes, **arguments)
    maths.require_unused(**{"unused rows": int(query_ends[-1]) != len(q)})
    pairs = zip(maths.spans(query_ends[1:].tolist()), maths.spans(key_ends[1:].tolist()), strict=True)
    each_own = slopes is not None and slopes.ndim == 2
    results = [
        _attend(q[i], k[j], v[j], slopes[n] if each_own else slopes, **arguments)
        for n, (i, j) in enumerate(pairs)
    ]
    return torch.cat(results)


def rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    **others: Any,
) -> Tensor:
    _require_no_others(others)
    positions = torch.as_tensor(seqlen_offsets).reshape(-1, 1) + torch.arange(x.shape[1])
    cos, sin = (
        (half.repeat_interleave(2, -1) if interleaved else half.tile(2))[positions].unsqueeze(-2)
        for half in (cos, sin)
    )
    turned, rest = x.tensor_split([cos.shape[-1]], -1)
    result = torch.cat([turned * cos + maths.quarter_turn(turned, interleaved) * sin, rest], -1)
    return x.copy_(result) if inplace else result


def norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    prenorm: bool = False,
    is_rms_norm: bool = False,
    zero_centered_weight: bool = False,
    **others: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    _require_no_others(others)
    total = x if residual is None else x + residual
    centred = total if is_rms_norm else total - total.mean(-1, keepdim=True)
    result = (
        centred * maths.reciprocal_rms(centred, 1, eps) * (1 + weight if zero_centered_weight else weight)
    )
    if bias is not None:
        result = result + bias
    return (result, total) if prenorm else result


def swiglu(x: Tensor, y: Tensor) -> Tensor:
    return silu(x) * y


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Tensor | None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    **others: Any,
) -> Tensor:
    """For [..., length, heads, features]."""
    _require_no_others(others)
    lags = maths.lags(q.shape[-3], k.shape[-3], from_end=True)
    before, after = (side if side >= 0 else torch.inf for side in window_size)

    def scores(products: Tensor) -> Tensor:
        scaled = products * (q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale)
        capped = softcap * (scaled / softcap).tanh() if softcap > 0 else scaled
        return capped if slopes is None else capped - slopes[..., None, None] * lags.abs()

    hidden = (lags > before) | (lags < (0 if causal else -after))
    q, k, v = (each.transpose(-3, -2) for each in (q, k, v))
    return maths.attention(q, k, v, scores, hidden).transpose(-3, -2)


def _require_no_others(others: dict[str, Any]) -> None:
    maths.require_unused(
        **{name: value for name, value in others.items() if name not in _NO_EFFECT_ON_VALUES}
    )
