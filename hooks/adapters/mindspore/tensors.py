"""MindSpore's tensors."""

from __future__ import annotations

from typing import Any

import mindspore as ms
import numpy as np
from mindspore._c_expression import TensorPy
from numpy.typing import NDArray

from opscope.hooks.adapters.mindspore.primitives import settings_of
from opscope.hooks.adapters.mindspore.runtime import target_of
from opscope.hooks.adapters.tensors import Tensors
from opscope.hooks.dtypes import name_of, numpy_dtype

# No float8: MindSpore has the dtypes, but can neither make such a tensor from an array nor read one.
DTYPES = {
    name: getattr(ms, name)
    for name in (
        *("bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    )
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_INEXACT = frozenset(dtype for name, dtype in DTYPES.items() if "float" in name or "complex" in name)


def can_have_gradient(value: object) -> bool:
    """MindSpore gives integers and flags a place in the graph too, and a gradient that means nothing."""
    return isinstance(value, TensorPy) and value.dtype in _INEXACT


class MindSporeTensors(Tensors):
    framework = "mindspore"

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, TensorPy)

    def to_numpy(self, tensor: Any) -> NDArray[Any]:
        """Always in row-major order, as MindSpore gives it."""
        if tensor.dtype not in _NAMES:
            raise ValueError(f"MindSpore cannot read the values of a {tensor.dtype} tensor")
        array: NDArray[Any] = tensor.asnumpy()
        # MindSpore has a NumPy dtype of its own for bfloat16, which nobody else knows.
        return array.view(numpy_dtype("bfloat16")) if tensor.dtype == ms.bfloat16 else array

    def from_numpy(self, array: NDArray[Any]) -> Any:
        native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
        self.dtype_of(name_of(native))
        return ms.Tensor(np.asarray(array, native, order="C"))

    def dtype_name(self, dtype: object) -> str | None:
        return _NAMES.get(dtype) or str(dtype).lower() if isinstance(dtype, ms.Type) else None

    def dtype_of(self, name: str) -> Any:
        if name not in DTYPES:
            raise ValueError(f"MindSpore {ms.__version__} takes no arrays of dtype {name[:40]!r}")
        return DTYPES[name]

    def place(self, value: Any, device: str) -> Any:
        # A parameter follows its first op to the device, and a copy would no longer be a parameter.
        if device == "cpu" or not self.is_tensor(value) or isinstance(value, ms.Parameter):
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
