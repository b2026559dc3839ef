"""A place where a back end is less accurate than the judge allows, by design."""

from __future__ import annotations

import math
from dataclasses import dataclass

PHASES = ("forward", "backward")


@dataclass(frozen=True, slots=True, kw_only=True)
class Deviation:
    """It applies only to the calls that it describes, and a call that needs it gets a note."""

    device: str
    """A kind of device, such as `cuda`."""
    framework: str = "torch"
    ops: str
    """Their names in a trace, with spaces between."""
    phases: tuple[str, ...] = PHASES
    dtypes: tuple[str, ...]
    """Those of the result."""
    bound: float
    """The further error, in eps of the result's dtype, relative to the result's scale."""
    cause: str
    """What the kernel does, to follow the op's name in a note."""
    source: str
    """Where the bound was measured or is documented."""
    spreads: bool = False
    """Whether the bound is relative to a result's neighbours too, since the kernel mixes their terms."""
    inputs: tuple[int, ...] = ()
    """It applies only to the gradients or the new values of the inputs at these positions. Empty for all."""
    filters: tuple[tuple[int, ...], ...] = ()
    """For a convolution: the sizes of filter that it applies to. Empty for all."""
    factor_above: float | None = None
    """It applies only to calls with an argument between this and 1."""
    terms: tuple[float, float] = (0, math.inf)
    """It applies only to sums of so many terms, from the first number to the second."""

    def __post_init__(self) -> None:
        if not isinstance(self.ops, str):
            raise TypeError(f"a deviation's ops are one string, such as 'exp tanh', not {self.ops!r}")
        if isinstance(self.dtypes, str):
            raise TypeError(f"a deviation's dtypes are a tuple, such as ({self.dtypes!r},)")
        if not self.phases or not set(self.phases) <= set(PHASES):
            raise ValueError(f"a deviation's phases are some of {PHASES}, not {self.phases!r}")
        if not 0 < self.bound < math.inf:
            raise ValueError(f"a deviation's bound is a positive number of eps, not {self.bound!r}")
