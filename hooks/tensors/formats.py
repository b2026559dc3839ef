"""Number formats: how finely each rounds, its range, which values are masks, and what a sum loses."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from opscope.hooks.tensors.dtypes import numpy_dtype

FLOAT32_EPS = 2.0**-23
FLOAT16_EPS = 2.0**-10
BFLOAT16_EPS = 2.0**-7
TF32_EPS = 2.0**-9
"""Twice TF32's spacing at 1. Some hardware truncates to TF32, which errs twice as far as rounding does."""
MASK_LEVEL = -9984.0
"""Attention masks stand in for -inf with values from -10,000 down. bfloat16 rounds -10,000 to this."""
_LOWEST_SHARE = 0.99
_STEPS_OUTSIDE_SUMS = 16


class LowerFormat(NamedTuple):
    name: str
    eps: float


LOWER_FORMATS = {
    "bf16": LowerFormat("bfloat16", BFLOAT16_EPS),
    "tf32": LowerFormat("TF32", TF32_EPS),
    "fp16": LowerFormat("float16", FLOAT16_EPS),
    "hf32": LowerFormat("HF32", TF32_EPS / 2),  # It has one bit more.
}
ENGINES = {"matmul": "matmuls", "conv": "convolutions", "rnn": "recurrent layers"}
"""The classes of op that may round float32 inputs to a lower format, each with a switch of its own."""
FLOAT16_BACKWARD = "float16_backward"
"""In the settings, in an engine's place: the backward passes of all engines, in float16."""


class Limits(NamedTuple):
    eps: float
    """The spacing of values at 1. Rounding to nearest errs by half of it at most."""
    smallest: float
    """The smallest positive value."""
    smallest_kept: float
    """The smallest that a kernel must keep. Devices flush subnormals where the range is wide."""
    largest: float


@cache
def limits_of(dtype: np.dtype[Any] | str) -> Limits | None:
    """None for a dtype that does not round, such as an integer."""
    try:
        info = ml_dtypes.finfo(numpy_dtype(dtype) if isinstance(dtype, str) else dtype)
    except ValueError:
        return None
    normal, subnormal = float(info.smallest_normal), float(info.smallest_subnormal)
    return Limits(float(info.eps), subnormal, normal if normal < 1e-30 else subnormal, float(info.max))


def eps_of(dtype: np.dtype[Any] | str) -> float:
    """0 for a dtype that does not round."""
    limits = limits_of(dtype)
    return limits.eps if limits else 0.0


def as_settings(formats: Mapping[str, str]) -> dict[str, Any]:
    """A record's precision settings, from a format by engine. Other words, such as `ieee`, lower nothing."""
    return {f"{name}_{engine}": True for engine, name in formats.items() if name in LOWER_FORMATS}


def lowered_format(settings: Mapping[str, Any], engine: str) -> LowerFormat | None:
    """What a record's precision settings let `engine` round its inputs to."""
    return next((format for name, format in LOWER_FORMATS.items() if settings.get(f"{name}_{engine}")), None)


def lowered_eps(settings: Mapping[str, Any], engine: str) -> float:
    """The eps of `lowered_format`. 0 if there is none."""
    format = lowered_format(settings, engine)
    return format.eps if format else 0.0


def accumulator_eps(eps: float) -> float:
    """Kernels that work at `eps` take their sums, and most other steps, in float32 or better."""
    return min(eps, FLOAT32_EPS)


def sum_error(terms: float, eps: float) -> float:
    """The scale of the error of a sum at `eps`, in any order, relative to its largest partial sum.

    Each addition errs by half an eps of a partial sum at most. Those errors have no common sign, so they add
    in quadrature (Higham and Mary, 2019). A few more steps stand for whatever is done before and after.
    """
    return math.sqrt(terms + _STEPS_OUTSIDE_SUMS) * accumulator_eps(eps) / 2


def is_mask(values: Any) -> Any:
    """Which real values are so low that they may stand for -inf, and say nothing of the size of the rest."""
    return values <= MASK_LEVEL


def is_lowest(values: Any, dtype: np.dtype[Any] | str) -> Any:
    """Which real values are about the lowest of `dtype`, or below: masks that can mean nothing but -inf."""
    limits = limits_of(dtype)
    return values <= (-_LOWEST_SHARE * limits.largest if limits else -math.inf)
