"""Calling NumPy's functions from a case table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opscope.hooks.frameworks.caller import Caller


class NumpyCaller(Caller):
    def seed(self, seed: int) -> None:
        np.random.seed(seed)

    def view(self, storage: Any, shape: Sequence[int], strides: Sequence[int], offset: int) -> Any:
        # Through plain bytes, because `as_strided` does not know the dtypes of ml_dtypes.
        raw = storage[offset:].view(f"V{storage.itemsize}")
        return as_strided(raw, shape, [stride * storage.itemsize for stride in strides]).view(storage.dtype)


ADAPTER = NumpyCaller()
