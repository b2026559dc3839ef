"""NumPy's arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from opscope.hooks.frameworks.tensors import Tensors
from opscope.hooks.ops.arguments import Constant
from opscope.hooks.ops.record import TensorEntry
from opscope.hooks.tensors.dtypes import name_of, numpy_dtype


class NumpyTensors(Tensors):
    framework = "numpy"
    types = (np.ndarray,)

    def describe(self, tensor: Any) -> TensorEntry:
        size = tensor.itemsize or 1
        return TensorEntry(
            tensor.shape, tuple(stride // size for stride in tensor.strides), tensor.dtype.name, "cpu"
        )

    def to_numpy(self, tensor: Any) -> NDArray[Any]:
        if type(tensor) is np.ndarray:
            return tensor
        if isinstance(tensor, np.ma.MaskedArray):
            raise ValueError("a masked array would lose its mask; use its .data and .mask")
        return np.asarray(tensor)

    def from_numpy(self, array: NDArray[Any]) -> Any:
        return array

    def dtype_name(self, dtype: object) -> str | None:
        return name_of(dtype) if isinstance(dtype, np.dtype) else None

    def dtype_of(self, name: str) -> Any:
        return numpy_dtype(name)

    def place(self, value: Any, device: str) -> Any:
        return value

    def is_plain(self, tensor: Any) -> bool:
        if type(tensor) is not np.ndarray and type(tensor) is not np.memmap:
            return False
        try:
            name_of(tensor.dtype)
        except ValueError:
            return False
        return True

    def constant(self, value: object) -> Constant | None:
        if isinstance(value, np.dtype) or (isinstance(value, type) and value in np.sctypeDict.values()):
            return Constant("dtype", np.dtype(value).name)
        return None


ADAPTER = NumpyTensors()
