"""PyTorch's tensors."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch._library.custom_ops import CustomOpDef

from opscope.hooks.adapters.torch.custom_ops import defined_in_place, reduce_op
from opscope.hooks.frameworks.tensors import Tensors
from opscope.hooks.ops.arguments import Constant
from opscope.hooks.ops.record import TensorEntry
from opscope.hooks.tensors.arrays import is_dense
from opscope.hooks.tensors.dtypes import name_of, numpy_dtype

_ALIGNMENT = 64  # As PyTorch allocates. Some kernels round differently on memory that is less aligned.
_SHARED_NAMES = frozenset(
    {"bool", "float16", "float32", "float64", "complex64", "complex128"}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
)
_SHARED = frozenset(getattr(torch, name) for name in _SHARED_NAMES)
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_CONSTANTS = {
    torch.dtype: "dtype",
    torch.device: "device",
    torch.layout: "layout",
    torch.memory_format: "memory_format",
}
STOCK_TYPES = (torch.Tensor, torch.nn.Parameter)


class TorchTensors(Tensors):
    framework = "torch"
    types = (torch.Tensor,)

    def describe(self, tensor: Any) -> TensorEntry:
        shape: tuple[int, ...] = ()
        strides: tuple[int, ...] = ()
        with suppress(RuntimeError):  # A nested or lazy tensor has no shape, and a compressed one no strides.
            shape = tuple(tensor.shape)
            strides = tensor.stride()
        if type(tensor) not in STOCK_TYPES and not all(type(length) is int for length in shape + strides):
            shape, strides = tuple(length if type(length) is int else -1 for length in shape), ()
        device = "cpu" if tensor.is_cpu else str(tensor.device)
        return TensorEntry(shape, strides, name_of_constant(tensor.dtype), device, tensor.requires_grad)

    def offset_of(self, tensor: Any) -> int:
        return int(tensor.storage_offset()) if type(tensor) in STOCK_TYPES and _has_values(tensor) else 0

    def to_numpy(self, tensor: Any) -> NDArray[Any]:
        # A capture must not record the conversion as the user's ops.
        with torch._C.DisableTorchFunction():
            try:
                if tensor.dtype in _SHARED:
                    array: NDArray[Any] = tensor.numpy(force=True)
                else:
                    dtype = numpy_dtype(name_of_constant(tensor.dtype))
                    host = tensor.detach().cpu().resolve_conj().resolve_neg()
                    array = host.view(_BITS[dtype.itemsize]).numpy().view(dtype)
            except (RuntimeError, TypeError, ValueError) as error:
                if _has_values(tensor) and not tensor.is_cpu:
                    raise  # The device has failed, which is no fault of the tensor.
                raise ValueError(f"this tensor has no dense values: {error}") from None
        return array

    def copy_to_numpy(self, tensor: Any) -> NDArray[Any]:
        """For the program's own tensors. Memory that NumPy has seen can never be resized, as FSDP's is."""
        with torch._C.DisableTorchFunction():
            return self.to_numpy(tensor.detach().clone() if tensor.is_cpu else tensor)

    def from_numpy(self, array: NDArray[Any]) -> Any:
        if not array.flags.writeable or not array.dtype.isnative or min(array.strides, default=0) < 0:
            array = array.astype(array.dtype if array.dtype.isnative else array.dtype.newbyteorder())
        name = name_of(array.dtype)
        dtype = None if name in _SHARED_NAMES else self.dtype_of(name)
        with torch._C.DisableTorchFunction():
            tensor = torch.from_numpy(array if dtype is None else array.view(np.dtype(f"i{array.itemsize}")))
            if tensor.data_ptr() % _ALIGNMENT and is_dense(array):
                tensor = tensor.clone()
            return tensor if dtype is None else tensor.view(dtype)

    def dtype_name(self, dtype: object) -> str | None:
        return name_of_constant(dtype) if isinstance(dtype, torch.dtype) else None

    def dtype_of(self, name: str) -> Any:
        dtype = vars(torch).get(name)
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"PyTorch {torch.__version__} has no dtype named {name[:40]!r}")
        return dtype

    def place(self, value: Any, device: str) -> Any:
        if isinstance(value, torch.nn.Module):
            return value if device == "cpu" else value.to(device)
        if not isinstance(value, torch.Tensor) or (device == "cpu" and value.is_cpu) or value.is_meta:
            return value
        if not value.requires_grad:
            return value.to(device)
        moved = value.detach().to(device).requires_grad_()  # Still a leaf, so that `.grad` gets filled.
        return torch.nn.Parameter(moved) if type(value) is torch.nn.Parameter else moved

    def is_plain(self, tensor: Any) -> bool:
        return (
            type(tensor) is torch.Tensor
            and not tensor.requires_grad
            and _has_values(tensor)
            and not vars(tensor)
        )

    def reduce(self, tensor: Any) -> tuple[Any, ...] | None:
        if isinstance(tensor, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return _op_named, (str(tensor), self.custom_ops(str(tensor).split(".")))
        if isinstance(tensor, CustomOpDef):
            return reduce_op(tensor)
        if isinstance(tensor, torch.nn.Module) and torch.nn.utils.parametrize.is_parametrized(tensor):
            return object.__new__, (type(tensor),), vars(tensor)  # It refuses because its class is unnamed.
        if type(tensor) not in STOCK_TYPES or not _has_values(tensor):
            return None
        gradient = tensor.grad if tensor.is_leaf else None
        is_parameter = type(tensor) is torch.nn.Parameter
        return _revive, (tensor.detach(), is_parameter, tensor.requires_grad, gradient, vars(tensor))

    def custom_ops(self, names: Collection[str]) -> list[Any]:
        return defined_in_place(names)

    def constant(self, value: object) -> Constant | None:
        kind = _CONSTANTS.get(type(value))
        return None if kind is None else Constant(kind, name_of_constant(value))


@functools.cache
def name_of_constant(constant: Any) -> str:
    return str(constant).removeprefix("torch.")


def _op_named(name: str, custom_ops: object) -> Any:
    """Unpickling `custom_ops` has registered the op, if it needed that."""
    return pkgutil.resolve_name(f"torch:ops.{name}")


def _has_values(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def _revive(
    data: torch.Tensor,
    is_parameter: bool,
    requires_grad: bool,
    gradient: torch.Tensor | None,
    attributes: dict[str, Any],
) -> torch.Tensor:
    tensor = torch.nn.Parameter(data, requires_grad) if is_parameter else data.requires_grad_(requires_grad)
    tensor.grad = gradient
    vars(tensor).update(attributes)
    return tensor


ADAPTER = TorchTensors()
