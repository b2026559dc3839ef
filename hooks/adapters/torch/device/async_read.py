"""Reads the tensors of an accelerator without making the host wait for it.

The work is queued on the tensor's own stream, so it sees the tensor as the op did. Results leave through
pinned buffers, and the host waits only when someone asks for one. `checked_read` says on which devices.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes

from opscope.hooks.adapters.torch.device import cuda_summary, op_summary
from opscope.hooks.ops.arguments import leaves
from opscope.hooks.tensors.dtypes import numpy_dtype
from opscope.hooks.tensors.layout import memory_order


def is_in_a_graph(tensor: torch.Tensor) -> bool:
    """While a CUDA graph is being built nothing runs, and whatever is queued becomes part of the graph."""
    # Not `is_cuda`, which the porting modules of other vendors make true of their own tensors.
    return tensor.device.type == "cuda" and torch._C._cuda_isCurrentStreamCapturing()


def copy_to_host(tensor: torch.Tensor) -> Callable[[], NDArray[Any]]:
    with without_modes():
        return send(tensor.detach().permute(memory_order(tensor.stride())))


def transfer(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function`, and waits if it copies to the host without blocking, so its result can be read."""
    result = function(*args, **kwargs)
    if kwargs.get("non_blocking") or any(each is True for each in args):
        with torch._C.DisableTorchFunction():
            tensors = [each for each in leaves((result, args, kwargs)) if isinstance(each, torch.Tensor)]
            if tensors and tensors[0].is_cpu:
                for source in tensors:
                    if not (source.is_cpu or source.is_meta or is_fake(source) or is_in_a_graph(source)):
                        _wait_for(source)
    return result


def _wait_for(tensor: torch.Tensor) -> None:
    back_end = getattr(torch, tensor.device.type, None)
    if tensor.device.type == "cuda":
        _stream_waiter(tensor)()
    elif back_end and hasattr(back_end, "synchronize"):
        back_end.synchronize()


def without_modes() -> AbstractContextManager[object]:
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext()


def send(tensor: torch.Tensor) -> Callable[[], NDArray[Any]]:
    """Starts a copy to the host. The array that it ends in holds the pinned buffer."""
    dtype = numpy_dtype(str(tensor.dtype).removeprefix("torch."))
    if not tensor.numel():
        return functools.partial(np.empty, 0, dtype)
    # Left to `copy_`, these would be done on the host, before the elements have arrived.
    tensor = tensor.resolve_conj().resolve_neg().contiguous()
    buffer = torch.empty(tensor.nbytes, dtype=torch.uint8, device="cpu", pin_memory=not tensor.is_cpu)
    elements: NDArray[Any] = buffer.numpy().view(dtype)
    if card := card_of(tensor):
        # Not `copy_`, after which PyTorch aborts the process if the buffer is freed on a failed card.
        wait_for_copy: Callable[[], object] = card.copy(tensor.data_ptr(), elements).wait
    else:
        buffer.view(tensor.dtype).view(tensor.shape).copy_(tensor, non_blocking=True)
        wait_for_copy = _stream_waiter(tensor)

    def wait() -> NDArray[Any]:
        wait_for_copy()
        return elements

    return wait


def card_of(tensor: torch.Tensor) -> cuda_summary.Card | None:
    return cuda_summary.card(tensor.get_device()) if tensor.device.type == "cuda" else None


def _stream_waiter(tensor: torch.Tensor) -> Callable[[], object]:
    """A function that waits for all that is queued now on the tensor's stream."""
    if tensor.is_cpu:
        return lambda: None
    module = torch.get_device_module(tensor.device)
    event = module.Event()
    event.record(module.current_stream(tensor.device))
    return event.synchronize  # type: ignore[no-any-return]


def summarize_with_ops(tensor: torch.Tensor) -> Callable[[], bytes | None]:
    with without_modes():
        figures, combine = op_summary.start(tensor)
        wait = send(figures)

    def finished() -> bytes | None:
        try:
            return combine(wait()).packed()
        except RuntimeError:
            return None

    return finished
