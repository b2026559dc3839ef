"""Reads PyTorch's tensors straight from their memory, and a device's without waiting for it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.parameter import is_lazy

from opscope.hooks.adapters.torch.capture import distributed_tensors
from opscope.hooks.adapters.torch.device import async_read, checked_read
from opscope.hooks.adapters.torch.tensors import STOCK_TYPES, name_of_constant
from opscope.hooks.frameworks.reader import Location, TensorReader, Unreadable
from opscope.hooks.tensors.dtypes import numpy_dtype
from opscope.hooks.tensors.layout import Layout, layout_of, memory_at

_NO_DISPATCH = torch.Tensor.__torch_dispatch__
_SURELY_REAL = 1 << 40
"""A tensor that has given up its memory has its offset for an address, and no offset is this large."""


class TorchReader(TensorReader):
    bypass = torch._C.DisableTorchFunction
    local_part = staticmethod(distributed_tensors.local_part)

    def locate(self, tensor: Any) -> Location | None:
        if type(tensor) not in STOCK_TYPES or tensor.is_neg():
            return None
        try:
            layout, address = _layout(tensor.shape, tensor.stride(), tensor.dtype), tensor.data_ptr()
        except (RuntimeError, NotImplementedError, TypeError):  # A symbolic shape cannot be hashed.
            return None
        if layout is None or (address < _SURELY_REAL and (tensor.is_meta or not _has_memory(tensor))):
            return None
        device = "cpu" if tensor.is_cpu else name_of_constant(tensor.device)
        return layout, address, device, tensor.requires_grad

    def host_array(self, tensor: Any) -> NDArray[Any]:
        if not tensor.is_cpu and _is_on_accelerator(tensor) and not async_read.is_in_a_graph(tensor):
            try:
                return checked_read.plain_copy(tensor)
            except (RuntimeError, ValueError):  # The device has failed, or cannot send this dtype.
                raise Unreadable(f"{tensor.device}'s {name_of_constant(tensor.dtype)}") from None
        # `.numpy()` is slower, is seen by dispatch modes, and forbids resizing the storage ever after.
        dtype = _numpy_dtype(tensor.dtype)
        if dtype is None or not tensor.is_cpu or not _has_memory(tensor):
            raise Unreadable(_sort_of(tensor))
        strides = [stride * dtype.itemsize for stride in tensor.stride()]
        array: NDArray[Any] = np.ndarray(tensor.shape, dtype, memory_at(tensor.data_ptr()), 0, strides)
        if dtype.kind == "c" and tensor.is_conj():
            array = np.asarray(array.conj())
        return np.asarray(-array) if tensor.is_neg() else array

    def storage(self, tensor: Any) -> Any:
        try:
            return tensor.untyped_storage()
        except (RuntimeError, NotImplementedError):
            return tensor

    def write_count(self, tensor: Any) -> int | None:
        return None if tensor.is_inference() else int(tensor._version)

    def summarize_on_device(self, tensor: Any, layout: Layout | None) -> Callable[[], bytes | None] | None:
        return checked_read.summarize(tensor, layout) if layout or _is_on_accelerator(tensor) else None

    def copy_from_device(self, tensor: Any) -> Callable[[], NDArray[Any]] | None:
        return checked_read.copy_to_host(tensor) if _is_on_accelerator(tensor) else None


@functools.cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype[Any] | None:
    try:
        return numpy_dtype(name_of_constant(dtype))
    except ValueError:
        return None


@functools.lru_cache(maxsize=4096)
def _layout(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> Layout | None:
    return layout_of(tuple(shape), strides, name_of_constant(dtype))


def _has_memory(tensor: Any) -> bool:
    """Whether it is dense and has memory of its own, which it has not given up."""
    if not _is_ordinary(tensor):
        return False
    try:
        return bool(tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize or not tensor.numel())
    except (RuntimeError, NotImplementedError):
        return False


def _is_on_accelerator(tensor: Any) -> bool:
    """Not `_has_memory`: a device need not tell the host an address."""
    if tensor.is_meta or _numpy_dtype(tensor.dtype) is None or not _is_ordinary(tensor):
        return False
    try:
        return bool(tensor.untyped_storage().nbytes() or not tensor.numel())
    except (RuntimeError, NotImplementedError):
        return False


def _is_ordinary(tensor: Any) -> bool:
    return type(tensor).__torch_dispatch__ is _NO_DISPATCH and not (tensor.is_nested or is_lazy(tensor))


def _sort_of(tensor: Any) -> str:
    if _has_memory(tensor) and async_read.is_in_a_graph(tensor):
        return "a CUDA graph's"
    if tensor.is_nested or tensor.is_quantized:
        return "nested" if tensor.is_nested else "quantized"
    if tensor.layout is not torch.strided:
        return name_of_constant(tensor.layout)
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return "torch.func"
    if torch._C._functorch.is_legacy_batchedtensor(tensor):
        return "vectorized"
    return f"{name_of_constant(tensor.dtype)} {type(tensor).__name__}"
