"""One case of a table, as the client sends it to a worker. It holds no tensor, only how to make each."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass, field
from typing import Any

from opscope.hooks.tensors.dtypes import numpy_dtype

NO_REFERENCE = "disable"
CUBE_MATH = "CubeMathType"
"""An attribute that is no argument. In ops-test-kit it sets the precision of an NPU's products."""
TIMEOUT_SIGNAL = signal.SIGALRM
"""What a worker dies of when a call runs past `Options.timeout`."""

_DTYPE_WORDS = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "long": "int64",
    "int": "int32",
    "short": "int16",
    "float8_e4m3": "float8_e4m3fn",
    "float8_e8m0": "float8_e8m0fnu",
}
_DTYPE_PREFIXES = {
    "f": "float",
    "fp": "float",
    "bf": "bfloat",
    "bfp": "bfloat",
    "c": "complex",
    "i": "int",
    "s": "int",
    "u": "uint",
    "hif": "hifloat",
    "hifp": "hifloat",
}
_OLD_910 = re.compile(r"^Ascend910(B|Pro[AB]|PremiumA)?$")
_VENDOR_DTYPES = re.compile(r"hifloat[48]|float4_e\dm\d(fn)?|u?int1|qu?int(8|16|32)")


class BadCase(ValueError):
    """A row cannot be run as it is written."""

    def __init__(self, column: str, problem: str) -> None:
        super().__init__(f"column {column}: {problem}")


@dataclass(frozen=True, slots=True)
class TensorSpec:
    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...]
    offset: int
    storage: int
    """Like `strides` and `offset`, it counts elements."""
    low: float = -2
    high: float = 2
    musts: tuple[float, ...] = ()
    """Values that must appear, the most wanted first."""


Input = TensorSpec | list[TensorSpec | None] | None


@dataclass(frozen=True, slots=True)
class Case:
    name: str
    function: str
    inputs: list[Input]
    attributes: dict[str, Any] = field(default_factory=dict)
    outs: tuple[int, ...] = ()
    """Which of `inputs` are to be written to."""
    reference: str | None = None
    """Another function, or `NO_REFERENCE`."""
    tolerances: tuple[tuple[float, float] | None, ...] = ()
    """`(rtol, share)` per output. Here and in `atols`, a single entry covers every output."""
    atols: tuple[float | None, ...] = ()
    chips: tuple[str, ...] = field(default=(), repr=False)
    """The series of chip that it is for, or after a `-`, is not for."""

    def is_for(self, chip: str) -> bool:
        """`chip` is the device's own name, such as `Ascend910B3`."""
        series = _OLD_910.sub("Ascend910A", chip).lower()
        wanted = [name.lower() for name in self.chips if not name.startswith("-")]
        barred = [name[1:].lower() for name in self.chips if name.startswith("-")]
        return (not wanted or series.startswith(tuple(wanted))) and not series.startswith(tuple(barred))


@dataclass(frozen=True, slots=True)
class Options:
    backward: bool = False
    time: bool = False
    repeat: int = 1
    evidence: bool = False
    """Whether a failure's tensors are wanted, for a repro."""
    timeout: float = field(default=0, repr=False)
    """Seconds for each call. A request's own timeout would count the import of the framework too."""
    explain: bool = field(default=False, repr=False)
    """Whether a failure is to be explained, which needs its tensors too."""


def dtype_named(text: str) -> str | None:
    """The usual name of a dtype that is spelt `fp16` or `torch.half`, say. None if it is no dtype."""
    name = text.strip().lower().rpartition(".")[2]
    name = re.sub(r"^[a-z]+(?=\d)", lambda prefix: _DTYPE_PREFIXES.get(prefix[0], prefix[0]), name)
    name = _DTYPE_WORDS.get(name, name)
    if _VENDOR_DTYPES.fullmatch(name):
        return name
    try:
        return name if name.isidentifier() and numpy_dtype(name) is not None else None
    except ValueError:
        return None
