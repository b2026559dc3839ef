"""A summary computed on a tensor's own device, with some thirty of PyTorch's ops."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from opscope.hooks.tensors import summary
from opscope.hooks.tensors.summary import BLOCK, BLOCK_WEIGHTS, COLUMNS, ROWS, Summary

_CHUNK = 256 * BLOCK  # Bounds the scratch memory that a summary takes on the device.


def start(tensor: torch.Tensor) -> tuple[torch.Tensor, Callable[[NDArray[Any]], Summary]]:
    """Figures on the device for a tensor that is not empty, and what makes them a summary on the host."""
    tensor = tensor.detach()
    flat = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)
    size = flat.numel()
    starts = range(0, size, _CHUNK)
    figures = torch.stack([_figures(flat[at : at + _CHUNK], at // BLOCK) for at in starts])
    return figures, lambda arrived: _combine(arrived.astype(np.float64).reshape(len(starts), -1), size)


def _figures(chunk: torch.Tensor, first_block: int) -> torch.Tensor:
    """Only elementwise ops and reductions: a matrix product would follow autocast and TF32."""
    wide = torch.float64 if chunk.dtype in (torch.float64, torch.int64, torch.int32) else torch.float32
    chunk = chunk.to(wide if chunk.device.type in ("cuda", "cpu") else torch.float32)
    finite = chunk.nan_to_num(0.0, 0.0, 0.0)
    low = chunk.nan_to_num(math.inf, math.inf, math.inf).amin()
    high = chunk.nan_to_num(-math.inf, -math.inf, -math.inf).amax()
    scale = finite.abs().amax().clamp_min(torch.finfo(chunk.dtype).tiny)
    rows = min(ROWS, -(-len(chunk) // COLUMNS))
    grid = torch.nn.functional.pad(finite / scale, (0, -len(chunk) % (rows * COLUMNS))).view(
        -1, rows, COLUMNS
    )
    block, row, column = _weights(chunk.device)
    columns = (grid * row[:rows, None]).sum(1)
    per_block = block[first_block % BLOCK_WEIGHTS :][: len(grid)]
    sketch = ((columns[:, :, None] * column).sum(1) * per_block).sum(0)
    counts = [chunk.isnan().sum().to(chunk.dtype), chunk.isinf().sum().to(chunk.dtype)]
    return torch.cat([torch.stack([low, high, scale, grid.sum(), (grid * grid).sum(), *counts]), sketch])


def _combine(figures: NDArray[Any], size: int) -> Summary:
    lows, highs, scales, totals, squares, nan_counts, inf_counts = figures.T[:7]
    nans, infs = int(nan_counts.sum()), int(inf_counts.sum())
    if nans + infs == size:
        return summary.EMPTY._replace(nan_count=nans, inf_count=infs)
    mean = float(totals / (size - nans - infs) @ scales)
    norm = math.hypot(*(np.sqrt(squares) * scales))
    return Summary(
        float(lows.min()), float(highs.max()), mean, norm, nans, infs, (scales @ figures[:, 7:]).tolist()
    )


@functools.cache
def _weights(device: torch.device) -> tuple[torch.Tensor, ...]:
    block, row, column = summary.weights()
    wrapped = np.concatenate([block, block[: _CHUNK // BLOCK]])
    with torch.inference_mode(False):
        return tuple(
            torch.tensor(each, dtype=torch.float32, device=device) for each in (wrapped, row, column)
        )
