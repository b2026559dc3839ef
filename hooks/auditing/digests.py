"""What a rank tells of its tensors, so that ranks can be checked against each other without sending those."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from xxhash import xxh3_128_hexdigest

from opscope.hooks.ops.call import Array
from opscope.hooks.tensors.arrays import raw_bytes

_BLOCK = 1 << 20  # Elements that are widened at a time.


@dataclass(frozen=True, slots=True)
class Digest:
    size: int
    dtype: str
    hash: str
    values: Array
    """The flat elements, or their `fold` if there are too many."""
    norms: Array | None = None
    """Of the weighted elements that went into each sum of a fold. None if `values` are the elements."""


@dataclass(frozen=True, slots=True)
class Piece:
    """A stretch of a collective's output, which should be what its `sources` gave for `slot`, reduced."""

    slot: int
    sources: tuple[int, ...]
    position: int
    """Which output it lies in."""
    offset: int
    """Where it starts there, in flat elements."""
    digest: Digest


@dataclass(frozen=True, slots=True)
class Contribution:
    """One rank's part in one collective."""

    verdict: int
    """The position of its record's verdict."""
    group: str
    ranks: tuple[int, ...]
    rank: int
    op: str
    """Empty if the rank's tensors could not be read, or its results had not arrived."""
    reduction: str
    """Empty for a collective that only moves values."""
    gave: dict[int, Digest]
    got: list[Piece]
    inputs: tuple[tuple[tuple[int, ...], str], ...]
    outputs: tuple[tuple[tuple[int, ...], str], ...]


@dataclass(frozen=True, slots=True)
class Snapshot:
    """One model's parameters on one rank."""

    model: str
    step: int | None
    """None at the end of the audit. Otherwise it is taken before the model's first call in that step."""
    file: str
    line: int
    parameters: dict[str, Digest]
    replicas: dict[str, str]
    """For a parameter that the framework manages, a name that is the same on the ranks that share it."""
    splits_forward: bool
    """Whether any module's forward pass had communicated by then."""
    passes_on: bool
    """Whether the rank had sent to or received from a single other, as the stages of a pipeline do."""
    gradients: str
    """A hash of those that an optimizer last saw, of the parameters without `replicas`. It may be empty."""


def digest_of(array: Array, width: int, most_kept: int = 0) -> Digest:
    """It has the elements themselves if there are no more than `width`, or than `most_kept`."""
    flat = np.ascontiguousarray(array).reshape(-1)
    hash, dtype = hash_of(flat), flat.dtype.name
    if flat.dtype.kind == "c":  # A sum treats the two parts alike.
        flat = flat.view(flat.real.dtype)
    if flat.size <= max(width, most_kept):
        return Digest(flat.size, dtype, hash, flat.copy())
    return Digest(flat.size, dtype, hash, *fold(flat, width))


def hash_of(array: Array) -> str:
    return xxh3_128_hexdigest(raw_bytes(np.ascontiguousarray(array).reshape(-1)))


def fold(flat: Array, width: int) -> tuple[Array, Array]:
    """Sum k is over the elements k, k + width and so on. Gives the sums, and the norms of their terms.

    The map is linear, so the fold of a sum is the sum of the folds. Each row has a weight of its own, with a
    random sign, so rounding errors add in quadrature and rows that have changed places show.
    """
    sums, squares, generator = np.zeros(width), np.zeros(width), np.random.default_rng(0)
    step = _BLOCK // width * width
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, step):
            block = flat[start : start + step].astype(np.float64)
            rows = np.pad(block, (0, -block.size % width)).reshape(-1, width)
            draws = generator.uniform(-0.5, 0.5, len(rows))
            rows *= (draws + np.copysign(0.5, draws))[:, None]
            sums += rows.sum(0)
            squares += np.square(rows).sum(0)
    return sums, np.sqrt(squares)
