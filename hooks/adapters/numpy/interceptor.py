"""NumPy's arrays. Its functions are recorded only through `wrap_primitive`."""

from __future__ import annotations

import functools
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opscope.hooks.frameworks.interceptor import Interceptor
from opscope.hooks.ops.arguments import Constant
from opscope.hooks.ops.record import TensorEntry


class NumpyInterceptor(Interceptor):
    framework = "numpy"
    tensor_types = (np.ndarray,)
    folders = (os.path.dirname(np.__file__),)

    def describe(self, tensor: Any) -> TensorEntry:
        size = tensor.itemsize or 1
        return TensorEntry(
            tensor.shape, tuple(stride // size for stride in tensor.strides), tensor.dtype.name, "cpu"
        )

    def host_array(self, tensor: Any) -> NDArray[Any] | None:
        if not _holds_numbers(tensor.dtype):
            return None
        array = np.asarray(tensor)
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())

    def kind_of(self, tensor: Any) -> str:
        return f"NumPy {tensor.dtype.name}"

    def memory(self, tensor: Any) -> Any:
        return tensor.base if isinstance(tensor.base, np.ndarray) else tensor

    def constant(self, value: Any) -> Constant | None:
        if isinstance(value, np.dtype) or (isinstance(value, type) and value in np.sctypeDict.values()):
            return Constant("dtype", np.dtype(value).name)
        return None

    def versions(self) -> dict[str, str]:
        return {"numpy": np.__version__}


@functools.lru_cache(maxsize=256)
def _holds_numbers(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes"


ADAPTER = NumpyInterceptor()
