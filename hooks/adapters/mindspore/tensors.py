"""MindSpore's tensors."""

from __future__ import annotations

from typing import Any

import mindspore as ms
import numpy as np
from mindspore._c_expression import TensorPy
from numpy.typing import NDArray

from opscope.hooks.adapters.mindspore.primitives import settings_of
from opscope.hooks.adapters.mindspore.runtime import device_of, target_of
from opscope.hooks.adapters.mindspore.version import IS_OLD
from opscope.hooks.frameworks.tensors import Tensors
from opscope.hooks.ops.record import TensorEntry
from opscope.hooks.tensors.dtypes import name_of, numpy_dtype

_FLOAT8 = ("float8_e4m3fn", "float8_e5m2")  # MindSpore converts these to and from bytes, but not arrays.
_DTYPES = {
    name: getattr(ms, name)
    for name in (
        *("bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128", *_FLOAT8),
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    )
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_INEXACT = frozenset(dtype for name, dtype in _DTYPES.items() if "float" in name or "complex" in name)


def can_have_gradient(value: object) -> bool:
    """MindSpore gives integers and flags a place in the graph too, and a gradient that means nothing."""
    return isinstance(value, TensorPy) and value.dtype in _INEXACT


class MindSporeTensors(Tensors):
    framework = "mindspore"
    types = (TensorPy,)

    def describe(self, tensor: Any) -> TensorEntry:
        dtype = str(self.dtype_name(tensor.dtype))
        requires_grad = tensor._requires_grad and can_have_gradient(tensor)
        return TensorEntry(
            tensor.shape, tuple(tensor.stride()), dtype, device_of(tensor.device), requires_grad
        )

    def to_numpy(self, tensor: Any) -> NDArray[Any]:
        """Always in row-major order, as MindSpore gives it."""
        name = _NAMES.get(tensor.dtype)
        if name is None or (name in _FLOAT8 and not tensor.is_contiguous()):
            raise ValueError(f"MindSpore cannot read the values of this {tensor.dtype} tensor")
        if name in _FLOAT8:
            return np.frombuffer(tensor.get_bytes(), numpy_dtype(name)).reshape(tensor.shape)
        array: NDArray[Any] = tensor.asnumpy()
        # MindSpore has a NumPy dtype of its own for bfloat16, which nobody else knows.
        return array.view(numpy_dtype(name)) if name == "bfloat16" else array

    def from_numpy(self, array: NDArray[Any]) -> Any:
        native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
        dtype = self.dtype_of(name_of(native))
        if native.name in _FLOAT8:
            return ms.Tensor(ms.Tensor.convert_bytes_to_tensor(array.tobytes(), array.shape, dtype))
        return ms.Tensor(np.asarray(array, native, order="C"))

    def dtype_name(self, dtype: object) -> str | None:
        return _NAMES.get(dtype) or str(dtype).lower() if isinstance(dtype, ms.Type) else None

    def dtype_of(self, name: str) -> Any:
        if name not in _DTYPES:
            raise ValueError(f"MindSpore {ms.__version__} has no dtype named {name[:40]!r}")
        return _DTYPES[name]

    def place(self, value: Any, device: str) -> Any:
        # A parameter follows its first op to the device, and a copy would no longer be a parameter.
        # An older version's tensors do so too.
        if device == "cpu" or IS_OLD or not self.is_tensor(value) or isinstance(value, ms.Parameter):
            return value
        return value.to(target_of(device))

    def is_plain(self, tensor: Any) -> bool:
        return type(tensor) is ms.Tensor and tensor.dtype in _NAMES

    def reduce(self, value: Any) -> tuple[Any, ...] | None:
        # MindSpore can't pickle a primitive, and nearly every cell holds one.
        return (_revive, (type(value), settings_of(value))) if isinstance(value, ms.ops.Primitive) else None


def _revive(primitive: type, settings: dict[str, Any]) -> Any:
    return primitive(**settings)


ADAPTER = MindSporeTensors()
