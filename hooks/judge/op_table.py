"""What is special about an op. An op with no row is a smooth function with one right answer."""

from __future__ import annotations

from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from typing import Any


@dataclass(frozen=True, slots=True)
class Traits:
    skip: str = ""
    """Why it is never replayed."""
    ignored: tuple[int, ...] = ()
    """Outputs that are workspace, with no right value."""
    moves: bool = False
    """It only moves values, so a replay in their own dtype gives the same bits."""
    pointwise: bool = False
    """Each result is rounded once from a few inputs, so large neighbours excuse no error."""
    casts: bool = False
    drops: bool = False
    """It has dropout inside, and is judged on a rerun without."""
    masks: bool = False
    """It zeroes a random choice of elements, and scales the others alike."""
    engine: str = ""
    """The precision setting that may round its inputs, as TF32 does: `matmul` or `conv`."""
    ties: bool = False
    """It picks among elements, and any of several equal ones is right."""
    signs: bool = False
    """Its vectors are right with either sign."""
    loose: str = ""
    """Why a result that differs from the replay's may be right too."""
    selects: bool = False
    """A NaN or Inf that does not come out of it was left behind on purpose."""
    saturates: bool = False
    """It gives the same for an infinite input as for a very large one."""
    inspects: bool = False
    """It looks at a tensor without using it up."""
    adds: bool = False
    """It adds to its first argument."""
    counts: bool = False
    """It is a way to compute positions."""
    unscales: bool = False
    """It is a gradient scaler's check for overflows."""


_ROWS: list[tuple[str, dict[str, Any]]] = []


@cache
def traits_of(op: str) -> Traits:
    """The traits of `op`, which its in-place and foreach forms share."""
    name = plain_name(op).removeprefix("foreach_")
    traits = Traits()
    for patterns, special in _ROWS:
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            traits = replace(traits, **special)
    return traits


def plain_name(op: str) -> str:
    """The name that an op shares with its in-place form."""
    return op.strip("_")
