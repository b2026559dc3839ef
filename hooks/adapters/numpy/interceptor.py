"""NumPy's arrays. Its functions are recorded only through `wrap_primitive`."""

from __future__ import annotations

import functools
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opscope.hooks.adapters.numpy.tensors import ADAPTER as TENSORS
from opscope.hooks.frameworks.reader import TensorReader, Unreadable
from opscope.hooks.recording.recorder import Interceptor


class NumpyReader(TensorReader):
    def host_array(self, tensor: Any) -> NDArray[Any]:
        if not _holds_numbers(tensor.dtype):
            raise Unreadable(f"NumPy {tensor.dtype.name}")
        array = np.asarray(tensor)
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())

    def storage(self, tensor: Any) -> Any:
        return tensor.base if isinstance(tensor.base, np.ndarray) else tensor


class NumpyInterceptor(Interceptor):
    folders = (os.path.dirname(np.__file__),)
    reader = NumpyReader(TENSORS)


@functools.lru_cache(maxsize=256)
def _holds_numbers(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes"


ADAPTER = NumpyInterceptor()
