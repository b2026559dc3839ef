"""Reads the tensors of an accelerator without making the host wait for it.

The work is queued on the tensor's own stream, so it sees the tensor as the op did. Results leave through
pinned buffers, and the host waits only when someone asks for one.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._python_dispatch import _disable_current_modes

from opscope.hooks import summary
from opscope.hooks.arrays import raw_bytes
from opscope.hooks.dtypes import numpy_dtype
from opscope.hooks.record import Summary, content_id, memory_order
from opscope.hooks.summary import BLOCK, BLOCK_WEIGHTS, COLUMNS, ROWS

_CHUNK = 256 * BLOCK  # Bounds the scratch memory that a summary takes on the device.


class _Transfer:
    """A tensor on its way to the host."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=not tensor.is_cpu)
        self._host.copy_(tensor, non_blocking=True)
        self._arrived = None
        if not tensor.is_cpu:
            module = torch.get_device_module(tensor.device)
            self._arrived = module.Event()
            self._arrived.record(module.current_stream(tensor.device))

    def wait(self) -> NDArray[Any]:
        """A copy, so that the pinned buffer can go back to PyTorch's pool."""
        if self._arrived is not None:
            self._arrived.synchronize()
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            dtype = numpy_dtype(str(self._host.dtype).removeprefix("torch."))
            if not self._host.numel():
                return np.empty(self._host.shape, dtype)
            elements: NDArray[Any] = self._host.view(-1).view(torch.uint8).numpy().view(dtype)
            return elements.reshape(self._host.shape).copy()


class _Arriving:
    def __init__(self, transfer: _Transfer, dtype: str) -> None:
        self._transfer: _Transfer | None = transfer
        self._dtype = dtype

    @functools.cached_property
    def id(self) -> str:
        return content_id(self._dtype, raw_bytes(self.read()))

    def read(self) -> NDArray[Any]:
        if transfer := self._transfer:
            self._elements = transfer.wait().reshape(-1)
            self._elements.flags.writeable = False
            self._transfer = None
        return self._elements


def copy_to_host(tensor: torch.Tensor) -> _Arriving:
    with _disable_current_modes():
        elements = tensor.detach().permute(memory_order(tensor.stride()))
        return _Arriving(_Transfer(elements), str(tensor.dtype).removeprefix("torch."))


def summarize(tensor: torch.Tensor) -> Callable[[], Summary]:
    """The same figures as `opscope.hooks.summary.summarize` gives on the host."""
    with _disable_current_modes():
        tensor = tensor.detach()
        flat = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)
        size = flat.numel()
        if not size:
            return lambda: summary.EMPTY
        starts = range(0, size, _CHUNK)
        transfers = [_Transfer(torch.stack([_figures(flat[at : at + _CHUNK], at // BLOCK) for at in starts]))]

    @functools.cache
    def finished() -> Summary:
        return _combine(transfers.pop().wait().astype(np.float64), size)

    return finished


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


def versions() -> dict[str, str]:
    """Of the toolkit and the driver. Never starts a device that the user's code has not."""
    toolkits = {"cuda": torch.version.cuda, "hip": torch.version.hip}
    found = {name: str(version) for name, version in toolkits.items() if version}
    if torch.cuda.is_initialized():
        found["card"] = torch.cuda.get_device_name()
        found["cudnn"] = str(torch.backends.cudnn.version())
    for vendor in ("nvidia", "amdgpu"):
        with contextlib.suppress(OSError):
            found["driver"] = Path("/sys/module", vendor, "version").read_text().strip()
    return found
