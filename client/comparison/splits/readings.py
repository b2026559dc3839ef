"""The ways in which the tensors of several ranks and calls may stand for the rows of a plain run's tensor."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from opscope.client.comparison.rows import Matrix, as_rows
from opscope.hooks.ops.record import TensorEntry

Shape = tuple[int, ...]


class Reading(NamedTuple):
    how: Literal["own", "joined", "summed"]
    """Whether a row is one rank's own, or is made of the rows of a group: side by side, or added up."""
    axis: int | None
    """Along which a row lies. None where each element is a row."""
    width: int
    groups: tuple[tuple[int, ...], ...] = ()
    """Of ranks."""

    def fits(self, shapes: Sequence[Shape]) -> bool:
        """Whether it can read tensors of these shapes, one from each rank of a group."""
        if self.how == "joined":
            return len({shape[:-1] for shape in shapes}) == 1 and sum(s[-1] for s in shapes) == self.width
        shape = shapes[0]
        if self.axis is None:
            return len(shape) == 1
        has_axis = self.axis == -1 or self.axis < len(shape) - 1
        return len(set(shapes)) == 1 and has_axis and shape[self.axis] == self.width

    def rows(self, entries: Sequence[TensorEntry]) -> Matrix:
        parts = [as_rows(np.asarray(entry.value), self.axis) for entry in entries]
        if len(parts) == 1:
            return parts[0]
        return np.hstack(parts) if self.how == "joined" else np.sum(parts, 0)

    def row_count(self, shape: Shape) -> int:
        return int(np.prod(shape)) // (1 if self.axis is None else shape[self.axis])


def readings(shape: Shape, ranks: int) -> Iterator[Reading]:
    """Of a plain tensor of `shape`, along its last axis, the plainest first."""
    yield Reading("own", -1, shape[-1])
    for groups in groupings(ranks):
        yield Reading("joined", -1, shape[-1], groups)
        yield Reading("summed", -1, shape[-1], groups)


def crosswise(shape: Shape) -> Iterator[Reading]:
    """For where the last axis is what was split: channels come first, or ranks share out the heads."""
    if len(shape) == 1:
        yield Reading("own", None, 1)
    for axis in reversed(range(len(shape) - 1)):
        if shape[axis] > 1:
            yield Reading("own", axis, shape[axis])


def groupings(ranks: int) -> Iterable[tuple[tuple[int, ...], ...]]:
    """The groups along any one axis of any mesh of these ranks."""
    found = []
    for size in range(ranks, 1, -1):
        for stride in range(1, ranks // size + 1):
            if ranks % (size * stride) == 0:
                mesh = np.arange(ranks).reshape(-1, size, stride).transpose(0, 2, 1).reshape(-1, size)
                found.append(tuple(map(tuple, mesh.tolist())))
    return found
