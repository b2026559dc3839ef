"""Names for NumPy dtypes, with those that NumPy lacks. A name is safe to read from a stranger."""

from __future__ import annotations

import functools
import re
from typing import Any

import numpy as np

# Stand-ins that hold the bits of dtypes which not every supported ml_dtypes has.
_STAND_INS: dict[str, np.dtype[Any]] = {
    "complex32": np.dtype([("real", "f2"), ("imag", "f2")]),
    **{
        name: np.dtype([(name, "u1")])
        for name in ("float4_e2m1fn_x2", *(f"{sign}int{bits}" for sign in ("", "u") for bits in "13567"))
    },
}
_ARRAY_PROTOCOL = re.compile(r"[<>|][biufcSUmM]\d{1,9}(\[\d{0,9}[a-zA-Z]{1,2}\])?")
_NUMBER = re.compile(r"bool|(u?int|b?float|b?complex)\d{1,3}(_[a-z0-9]+)?")


@functools.lru_cache(maxsize=256)
def numpy_dtype(name: str) -> np.dtype[Any]:
    """The dtype called `float32`, `bfloat16` or `>i4`, say. It never holds Python objects."""
    if name in _STAND_INS:
        return _STAND_INS[name]
    if _NUMBER.fullmatch(name) and name != "bool" and not hasattr(np, name):
        import ml_dtypes

        if hasattr(ml_dtypes, name):
            found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
            return found
    elif _NUMBER.fullmatch(name) or _ARRAY_PROTOCOL.fullmatch(name):
        try:
            return np.dtype(name)
        except TypeError:
            pass
    raise ValueError(f"there is no dtype named {name[:40]!r}")


@functools.lru_cache(maxsize=256)
def name_of(dtype: np.dtype[Any]) -> str:
    """The reverse of `numpy_dtype`."""
    for name, stand_in in _STAND_INS.items():
        if dtype == stand_in:
            return name
    if dtype.isnative and _NUMBER.fullmatch(dtype.name):
        return dtype.name
    if dtype.type.__module__ == "numpy" and _ARRAY_PROTOCOL.fullmatch(dtype.str):
        return dtype.str
    raise ValueError(f"dtype {dtype} is not a number, a time or a string of fixed width")
