"""The formulas that the references share."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opscope.hooks.frameworks.replayer import OPAQUE, NoReference


def require_unused(**arguments: Any) -> None:
    """Refuses a call that uses an option for which the reference has no formula."""
    for name, value in arguments.items():
        if isinstance(value, Tensor) or value:
            raise NoReference(OPAQUE, f"the shipped reference does not cover {name}")


def reciprocal_rms(x: Tensor, axes: int, eps: float) -> Tensor:
    return (x.square().mean([*range(-axes, 0)], keepdim=True) + eps).rsqrt()


def quarter_turn(x: Tensor, interleaved: bool) -> Tensor:
    """Maps each pair (a, b) of the last axis to (-b, a). A pair is two neighbours, or one from each half."""
    axis = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack((-second, first), axis).flatten(-2)


def lags(queries: int, keys: int, from_end: bool) -> Tensor:
    """How far each key lies before each query. With `from_end` the last of each are level, else the first."""
    return torch.arange(queries)[:, None] + (keys - queries if from_end else 0) - torch.arange(keys)


def attention(q: Tensor, k: Tensor, v: Tensor, adjust: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    """For [..., heads, length, features]. `adjust` turns products into scores. A blind query gives 0."""
    k, v = (each.repeat_interleave(q.shape[-3] // each.shape[-3], -3) for each in (k, v))
    blind = hidden.all(-1, keepdim=True)
    weights = adjust(q @ k.mT).masked_fill(hidden & ~blind, -torch.inf).softmax(-1)
    return weights.masked_fill(blind, 0) @ v


def spans(ends: Sequence[int]) -> list[slice]:
    """The sequences of a packed batch, from the running total of their lengths."""
    return [slice(start, end) for start, end in itertools.pairwise([0, *ends])]
