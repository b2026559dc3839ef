"""One tensor that a call gave, beside the same tensor from the replay."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from opscope.hooks.auditing.accuracy.precision import wide_dtype
from opscope.hooks.auditing.results import Role, Worst
from opscope.hooks.ops.call import Array, OpCall, Results
from opscope.hooks.tensors.dtypes import numpy_dtype
from opscope.hooks.tensors.formats import MASK_LEVEL, is_mask, limits_of
from opscope.hooks.tensors.layout import memory_order

_SAMPLE = 4096
_SHORTEST_ROW = 32
_BLOCK = 1 << 15  # Elements. A few float64 arrays of this size stay in a core's cache.
NAMES = {
    "output": "output {}",
    "changed": "input {} after the call",
    "grad_input": "the gradient of input {}",
}


class Mismatch(Exception):
    """Results differ from the replay's in more than their values."""


@dataclass(eq=False)
class Pair:
    role: Role
    position: int
    got: Array
    expected: Array
    dtype: np.dtype[Any]
    """The narrowest that it has been: under autocast, a float32 gradient was computed in 16 bits."""

    @property
    def name(self) -> str:
        return NAMES[self.role].format(self.position)

    def counterpart(self, results: Results) -> Array | None:
        """The same tensor from another replay."""
        return (
            results.changed.get(self.position) if self.role == "changed" else results.outputs[self.position]
        )

    def rows(self, array: Array) -> Array:
        """An array of this pair's shape as a matrix, whose rows are neighbours in the device's memory."""
        return array.transpose(self._order).reshape(-1, self._row_length)

    def from_rows(self, rows: Array) -> Array:
        return rows.reshape([self.got.shape[axis] for axis in self._order]).transpose(np.argsort(self._order))

    def blocks(self) -> Iterator[slice]:
        """Slices of `rows` that are small enough to work on quickly."""
        step = max(1, _BLOCK // self._row_length)
        return (slice(start, start + step) for start in range(0, self.got.size // self._row_length, step))

    def sampled(self, array: Array) -> Array:
        """Some elements of an array of this pair's shape, in float64: always the same ones."""
        chosen = array.reshape(-1) if array.size <= _SAMPLE else array[_sample_index(array.shape)]
        return chosen.astype(wide_dtype(array))

    @cached_property
    def sample(self) -> tuple[Array, Array]:
        return self.sampled(self.got), self.sampled(self.expected)

    def worst(self, badness: Array, allowance: Array | float = 0.0) -> Worst:
        """The element at which `badness`, an array of this pair's shape, is highest."""
        index = tuple(map(int, np.unravel_index(np.argmax(badness), self.got.shape)))
        allowed = float(np.broadcast_to(allowance, self.got.shape)[index])
        got, expected = self.got[index], self.expected[index]
        if self.got.dtype.kind == "c":
            part: Any = np.imag if abs((got - expected).imag) > abs((got - expected).real) else np.real
            got, expected = part(got), part(expected)
        return Worst(self.role, self.position, index, float(got), float(expected), allowed)

    @cached_property
    def _order(self) -> list[int]:
        return memory_order(self.got.strides)

    @cached_property
    def _row_length(self) -> int:
        length = 1
        for axis in reversed(self._order):
            if length < _SHORTEST_ROW:
                length *= self.got.shape[axis]
        return length


def row_sizes(rows: Array, expected: Array) -> Array:
    """The root mean square of each of some rows, as a column. Where `expected` is a mask, they count as 0."""

    def sizes_of(values: Array) -> Array:
        sizes: Array = np.sqrt(np.einsum("ij,ij->i", values, values) / values.shape[1])[:, None]
        return sizes

    sizes = sizes_of(rows)
    if sizes.max() < -MASK_LEVEL / rows.shape[1] ** 0.5:
        return sizes
    ordinary = np.isfinite(expected) & ~is_mask(expected.real)
    return np.nan_to_num(sizes_of(np.where(ordinary, rows, 0)), posinf=0)


def given(call: OpCall, got: Results) -> Iterator[tuple[Role, int, Array]]:
    """Each tensor of `got` that has elements."""
    for position, output in enumerate(got.outputs):
        if output is not None and output.size:
            yield "grad_input" if call.backward else "output", position, output
    yield from (("changed", position, array) for position, array in got.changed.items() if array.size)


def paired(call: OpCall, got: Results, expected: Results) -> list[Pair]:
    """Raises `Mismatch` unless there are as many tensors on each side, in the same shapes."""
    if len(got.outputs) != len(expected.outputs):
        raise Mismatch(f"it gave {len(got.outputs)} tensors, and the replay {len(expected.outputs)}")
    for position, (ours, theirs) in enumerate(zip(got.outputs, expected.outputs, strict=True)):
        if ours is not None and theirs is not None and ours.shape != theirs.shape:
            raise Mismatch(f"result {position} has shape {list(ours.shape)}, not {list(theirs.shape)}")
    pairs = []
    for role, position, array in given(call, got):
        other = expected.changed.get(position) if role == "changed" else expected.outputs[position]
        if other is None:
            other = call.inputs[position] if role == "changed" else np.zeros(array.shape)
        if other.shape == array.shape:  # An `out=` tensor may have been resized.
            through = [numpy_dtype(name) for name in call.output_dtypes if call.backward and limits_of(name)]
            dtype = min(
                [array.dtype, *through], key=lambda dtype: dtype.itemsize // (1 + (dtype.kind == "c"))
            )
            pairs.append(Pair(role, position, array, other, dtype))
    return pairs


@lru_cache(maxsize=128)
def _sample_index(shape: tuple[int, ...]) -> tuple[Array, ...]:
    flat = np.random.default_rng(0).choice(math.prod(shape), _SAMPLE, replace=False)
    return np.unravel_index(np.sort(flat), shape)
