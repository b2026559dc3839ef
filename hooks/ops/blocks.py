"""Cuts a large call into blocks, each a smaller call of the same op whose results are part of the whole's.

Axes that run together share a label, as in `einsum`. A result may be cut along any label that it has, if
every tensor with that label is cut alike. So `linear`'s output is cut by rows and columns, its input's
gradient by rows and depth, and its weight's by columns and depth.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from opscope.hooks.ops.call import Array, OpCall, Results

Label = str | int
Labels = tuple[Label | None, ...]
"""One for each axis of a tensor. None for an axis that is never cut."""
Index = tuple[slice, ...]

_LAST_AXIS = 16
"""The last axis is cut only if it is this many times as long as another: short rows are read slowly."""
_LARGER_FACTORS = 8
"""A product's factors may be this many times as large as a block. It is slow in narrow strips."""


def largest_size(call: OpCall, got: Results) -> int:
    return max((array.size for array in (*call.inputs, *got.outputs) if array is not None), default=0)


@dataclass(frozen=True)
class Axes:
    """How the axes of one call's tensors run together."""

    shapes: Sequence[tuple[int, ...]]
    inputs: Sequence[Labels]
    output: Labels
    """Those of every output."""
    is_product: bool = False
    """Whether it is a matrix product, which is quickest in square blocks of its result."""
    work: float = 1
    """How many values it computes on its way for each element of its largest tensor."""
    summed: tuple[Any, float] | None = None
    """For a sum or a mean of the first input's rows: the template that sums them, and one row's weight."""

    @cached_property
    def lengths(self) -> dict[Label, list[int]]:
        """Those of each label's axes, in order. They differ where heads share their keys in groups."""
        lengths: dict[Label, list[int]] = {}
        for labels, shape in zip(self.inputs, self.shapes, strict=True):
            for label, length in zip(labels, shape, strict=True):
                if label is not None:
                    lengths[label] = sorted([*lengths.get(label, ()), length])
        return lengths

    def fit(self, call: OpCall, got: Results) -> bool:
        """Whether the results have the shapes that the labels promise. A faulty kernel's may not."""
        outputs, inputs = got.outputs, dict(got.changed)
        if call.grad_outputs is not None:
            outputs, inputs = call.grad_outputs, {n: a for n, a in enumerate(got.outputs) if a is not None}
        return all(array.shape == self.shapes[n] for n, array in inputs.items()) and all(
            array is None or self._fits_an_output(array.shape) for array in outputs
        )

    def _fits_an_output(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == len(self.output) and all(
            label not in self.lengths or length == self.lengths[label][-1]
            for label, length in zip(self.output, shape, strict=True)
        )

    def cut(self, call: OpCall, got: Results, size: int) -> list[Division]:
        """The `divisions` that cover the results. Empty if one of those is too large and cannot be cut."""
        divisions = self.divisions(
            size, [each is not None for each in got.outputs] if call.backward else None
        )
        return [] if any(len(each) == 1 and each.size > size for each in divisions) else divisions

    def divisions(self, size: int, gradients: Sequence[bool] | None = None) -> list[Division]:
        """Covers the outputs, or the inputs' `gradients`, with blocks of about `size` elements if it can."""
        if gradients is None:
            return [self._divided(self.output, size, ())]
        wanted = [position for position, is_wanted in enumerate(gradients) if is_wanted]
        wanted.sort(key=lambda position: -math.prod(self.shapes[position]))
        if wanted and not self.is_product:
            shared = [
                label for label in self.inputs[wanted[0]] if all(label in self.inputs[n] for n in wanted)
            ]
            if (together := self._divided(shared, size, tuple(wanted))).size <= size:
                return [together]
        divisions = []
        while wanted:
            labels = self.inputs[wanted[0]]
            # The gradient of a bias does not depend on the depth, so it goes with that of the weight.
            needed = {*labels} & {*self.output} - {None}
            alike = tuple(position for position in wanted if needed <= {*self.inputs[position]})
            divisions.append(self._divided(labels, size, alike))
            wanted = [position for position in wanted if position not in alike]
        return divisions

    def _divided(self, labels: Sequence[Label | None], size: int, gradients: tuple[int, ...]) -> Division:
        """Halves the longest axis of the largest tensor, until that is small enough or has none to halve."""
        counts = {label: 1 for label in labels if label is not None and label in self.lengths}
        output = self.output, tuple(self.lengths[n][-1] if n in self.lengths else 1 for n in self.output)
        tensors = [*zip(self.inputs, self.shapes, strict=True), output]
        result = tensors[gradients[0] if gradients else -1]

        def elements(tensor: tuple[Labels, tuple[int, ...]]) -> float:
            weight = 1 / _LARGER_FACTORS if self.is_product and tensor is not result else self.work
            return weight * math.prod(tensor[1]) / math.prod(counts[n] for n in tensor[0] if n in counts)

        while elements(largest := max(tensors, key=elements)) > size:
            left = {
                label: self.lengths[label][0] / counts[label]
                for label in largest[0]
                if label is not None and label in counts and self.lengths[label][0] >= 2 * counts[label]
            }
            if not left:
                break
            if (last := largest[0][-1]) is not None and last in left and not self.is_product:
                left[last] /= _LAST_AXIS
            counts[max(left, key=left.__getitem__)] *= 2
        return Division(
            self, gradients, {n: count for n, count in counts.items() if count > 1}, elements(largest)
        )


@dataclass(frozen=True, slots=True)
class Division:
    """Blocks that together cover some of a call's results, in row-major order."""

    axes: Axes
    gradients: tuple[int, ...]
    """The inputs whose gradients the blocks give. Empty for a forward call."""
    counts: Mapping[Label, int]
    """How many parts each label is cut into."""
    size: float
    """About how many elements a block has."""

    def __len__(self) -> int:
        return math.prod(self.counts.values())

    def __iter__(self) -> Iterator[Block]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, number: int) -> Block:
        spans = {}
        for label, count in reversed(list(self.counts.items())):
            number, part = divmod(number, count)
            length = self.axes.lengths[label][0]
            spans[label] = length * part // count, length * (part + 1) // count
        return Block(self.axes, self.gradients, spans)


@dataclass(frozen=True, slots=True)
class Block:
    axes: Axes
    gradients: tuple[int, ...]
    spans: Mapping[Label, tuple[int, int]]
    """The start and the stop along the shortest axis of each label that is cut."""

    def index(self, shape: tuple[int, ...], position: int | None = None) -> Index:
        """Where the block lies in the input at `position`, or else in an output, or in its gradient."""
        labels = self.axes.output if position is None else self.axes.inputs[position]
        index = []
        for label, length in zip(labels, shape, strict=True):
            if label is None or label not in self.spans:
                index.append(slice(0, length))
            else:
                group = length // self.axes.lengths[label][0]
                index.append(slice(*(group * end for end in self.spans[label])))
        return tuple(index)

    def call(self, whole: OpCall) -> OpCall:
        """The block as a call of its own. Its arrays are views of the whole's."""
        inputs = [self._part(array, position) for position, array in enumerate(whole.inputs)]
        call = replace(whole, inputs=inputs, strides=(), grad_strides=(), offsets={})
        if whole.grad_outputs is None:
            return call
        gradients = [None if each is None else self._part(each) for each in whole.grad_outputs]
        if self.axes.summed:
            template, share = self.axes.summed
            call = replace(call, template=template)
            gradients = [
                None if each is None else np.asarray(each.astype(float) * share) for each in gradients
            ]
        wanted = [position in self.gradients for position in range(len(inputs))]
        return replace(call, requires_grad=wanted, grad_outputs=gradients)

    def results(self, whole: Results) -> Results:
        if self.gradients:
            given = enumerate(whole.outputs)
            return Results(
                [self._part(a, n) if a is not None and n in self.gradients else None for n, a in given]
            )
        return Results(
            [None if each is None else self._part(each) for each in whole.outputs],
            {position: self._part(each, position) for position, each in whole.changed.items()},
        )

    def _part(self, array: Array, position: int | None = None) -> Array:
        return array[self.index(array.shape, position)] if array.ndim else array
