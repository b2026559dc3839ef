"""A tolerance that a user states, in place of the judge's own allowance."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Tolerance:
    """An element is outside if `|got - expected| > atol + rtol * |expected|`, and `share` of them may be."""

    rtol: float
    atol: float = 0.0
    share: float = 0.0
