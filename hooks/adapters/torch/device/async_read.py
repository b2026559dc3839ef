"""Reads the tensors of an accelerator without making the host wait for it.

The work is queued on the tensor's own stream, so it sees the tensor as the op did. Results leave through
pinned buffers, and the host waits only when someone asks for one. NVIDIA's cards have a kernel for
summaries. Any other device computes them with some thirty of PyTorch's own ops.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes

from opscope.hooks.adapters.torch.device import cuda_summary
from opscope.hooks.ops.arguments import leaves
from opscope.hooks.tensors import summary
from opscope.hooks.tensors.dtypes import numpy_dtype
from opscope.hooks.tensors.layout import Layout, memory_order
from opscope.hooks.tensors.summary import BLOCK, BLOCK_WEIGHTS, COLUMNS, ROWS, Summary

_CHUNK = 256 * BLOCK  # Bounds the scratch memory that a summary takes on the device.


def is_in_a_graph(tensor: torch.Tensor) -> bool:
    """While a CUDA graph is being built nothing runs, and whatever is queued becomes part of the graph."""
    return tensor.is_cuda and torch._C._cuda_isCurrentStreamCapturing()


def copy_to_host(tensor: torch.Tensor) -> Callable[[], NDArray[Any]] | None:
    if is_in_a_graph(tensor):
        return None
    with _without_modes():
        return _send(tensor.detach().permute(memory_order(tensor.stride())))


def summarize(tensor: torch.Tensor, layout: Layout | None) -> Callable[[], bytes | None] | None:
    """The same figures as `opscope.hooks.tensors.summary.summarize` gives on the host."""
    if is_in_a_graph(tensor):
        return None
    if layout and cuda_summary.can_read(layout) and (card := _card_of(tensor)):
        return card.summarize(tensor.data_ptr(), layout.walk)
    return _summarize_with_ops(tensor)


def transfer(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function`, and waits if it copies to the host without blocking, so its result can be read."""
    result = function(*args, **kwargs)
    if kwargs.get("non_blocking") or any(each is True for each in args):
        with torch._C.DisableTorchFunction():
            tensors = [each for each in leaves((result, args, kwargs)) if isinstance(each, torch.Tensor)]
            if tensors and tensors[0].is_cpu:
                for source in tensors:
                    has_events = hasattr(getattr(torch, source.device.type, None), "Event")
                    if has_events and not is_fake(source) and not is_in_a_graph(source):
                        _stream_waiter(source)()
    return result


def _without_modes() -> AbstractContextManager[object]:
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext()


def _send(tensor: torch.Tensor) -> Callable[[], NDArray[Any]]:
    """Starts a copy to the host. The array that it ends in holds the pinned buffer."""
    dtype = numpy_dtype(str(tensor.dtype).removeprefix("torch."))
    if not tensor.numel():
        return functools.partial(np.empty, 0, dtype)
    # Left to `copy_`, these would be done on the host, before the elements have arrived.
    tensor = tensor.resolve_conj().resolve_neg().contiguous()
    buffer = torch.empty(tensor.nbytes, dtype=torch.uint8, device="cpu", pin_memory=not tensor.is_cpu)
    elements: NDArray[Any] = buffer.numpy().view(dtype)
    if card := _card_of(tensor):
        # Not `copy_`, after which PyTorch aborts the process if the buffer is freed on a failed card.
        wait_for_copy: Callable[[], object] = card.copy(tensor.data_ptr(), elements).wait
    else:
        buffer.view(tensor.dtype).view(tensor.shape).copy_(tensor, non_blocking=True)
        wait_for_copy = _stream_waiter(tensor)

    def wait() -> NDArray[Any]:
        wait_for_copy()
        return elements

    return wait


def _card_of(tensor: torch.Tensor) -> cuda_summary.Card | None:
    return cuda_summary.card(tensor.get_device()) if tensor.is_cuda else None


def _stream_waiter(tensor: torch.Tensor) -> Callable[[], object]:
    """A function that waits for all that is queued now on the tensor's stream."""
    if tensor.is_cpu:
        return lambda: None
    module = torch.get_device_module(tensor.device)
    event = module.Event()
    event.record(module.current_stream(tensor.device))
    return event.synchronize  # type: ignore[no-any-return]


def _summarize_with_ops(tensor: torch.Tensor) -> Callable[[], bytes | None]:
    with _without_modes():
        tensor = tensor.detach()
        flat = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)
        size = flat.numel()
        if not size:
            return summary.EMPTY.packed
        starts = range(0, size, _CHUNK)
        wait = _send(torch.stack([_figures(flat[at : at + _CHUNK], at // BLOCK) for at in starts]))

    def finished() -> bytes | None:
        try:
            figures = wait().astype(np.float64)
        except RuntimeError:
            return None
        return _combine(figures.reshape(len(starts), -1), size).packed()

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
