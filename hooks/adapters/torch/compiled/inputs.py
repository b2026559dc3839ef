"""Copies of a graph's inputs that lie in memory as the originals do, since compilers go by that."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from opscope.hooks.adapters.torch.compiled import internals
from opscope.hooks.adapters.torch.tensors import ADAPTER as TENSORS
from opscope.hooks.ops.arguments import leaves
from opscope.hooks.ops.call import Array


class Placement(NamedTuple):
    """All about an input but its elements."""

    device: str
    strides: tuple[int, ...]
    offset: int
    storage: int
    """The position of the first input in the same memory."""
    is_view: bool
    base: int | None
    """The position of the input that it is a view of."""
    same_as: int
    """The position of the first input that is this very tensor."""
    requires_grad: bool
    is_leaf: bool


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def storage_of(tensor: torch.Tensor) -> int:
    """The same for tensors that share memory, while they live."""
    tensor = internals.unwrapped(tensor)
    return int(tensor.untyped_storage()._cdata) if tensor.layout is torch.strided else id(tensor)


def span_of(shape: Iterable[int], strides: Iterable[int]) -> int:
    """How many elements of memory lie between a tensor's first and its last, both included."""
    lengths = list(shape)
    return (
        0 if 0 in lengths else 1 + sum((n - 1) * stride for n, stride in zip(lengths, strides, strict=True))
    )


def placements_of(tensors: Sequence[torch.Tensor]) -> list[Placement]:
    positions: dict[int, int] = {}
    storages: dict[tuple[int, torch.dtype], int] = {}
    for position, tensor in enumerate(tensors):
        positions.setdefault(id(tensor), position)
        storages.setdefault((storage_of(tensor), tensor.dtype), position)
    placements = []
    for tensor in tensors:
        base = tensor._base
        # The gradient of a view would reach a base that takes one.
        has_base = base is not None and not base.requires_grad and base.dtype is tensor.dtype
        placements.append(
            Placement(
                device=str(tensor.device),
                strides=tuple(tensor.stride()),
                offset=int(tensor.storage_offset()),
                storage=storages[storage_of(tensor), tensor.dtype],
                is_view=base is not None,
                base=positions.get(id(base)) if has_base else None,
                same_as=positions[id(tensor)],
                requires_grad=tensor.requires_grad,
                is_leaf=tensor.is_leaf,
            )
        )
    return placements


def storage_sizes(arrays: Sequence[Array], placements: Sequence[Placement]) -> dict[int, int]:
    sizes: dict[int, int] = {}
    for array, place in zip(arrays, placements, strict=True):
        end = place.offset + span_of(array.shape, place.strides)
        sizes[place.storage] = max(sizes.get(place.storage, 0), end)
    return sizes


def placed(
    arrays: Sequence[Array], placements: Sequence[Placement], wide: bool = False
) -> list[torch.Tensor]:
    """New tensors that need no gradient. If `wide`, they are on the CPU, and those that round in float64."""
    sizes = storage_sizes(arrays, placements)
    memory: dict[int, torch.Tensor] = {}
    for array, place in zip(arrays, placements, strict=True):
        values = TENSORS.from_numpy(array)
        if place.storage not in memory:
            memory[place.storage] = torch.zeros(sizes[place.storage], dtype=wide_dtype(values.dtype, wide))
        distinct = values[tuple(slice(None if stride else 1) for stride in place.strides)]
        memory[place.storage].as_strided(distinct.shape, place.strides, place.offset).copy_(distinct)
    if not wide:
        memory = {first: flat.to(placements[first].device) for first, flat in memory.items()}

    def view(of: torch.Tensor, position: int) -> torch.Tensor:
        return of.as_strided(
            arrays[position].shape, placements[position].strides, placements[position].offset
        )

    tensors = [view(memory[place.storage], position) for position, place in enumerate(placements)]
    tensors = [
        tensor if place.is_view else tensor.detach()
        for tensor, place in zip(tensors, placements, strict=True)
    ]
    for position, place in enumerate(placements):
        if place.base is not None:
            tensors[position] = view(tensors[place.base], position)
    return [tensors[place.same_as] for place in placements]


def wide_dtype(dtype: torch.dtype, wide: bool = True) -> torch.dtype:
    if wide and dtype.is_complex:
        return torch.complex128
    return torch.float64 if wide and dtype.is_floating_point else dtype


def differentiable(tensors: Sequence[torch.Tensor], placements: Sequence[Placement]) -> list[torch.Tensor]:
    """Makes leaves of those that take a gradient, and gives the tensors to call the graph with."""
    handed: list[torch.Tensor] = []
    for position, (tensor, place) in enumerate(zip(tensors, placements, strict=True)):
        if place.same_as != position:
            handed.append(handed[place.same_as])
        elif not place.requires_grad or place.is_leaf:
            handed.append(tensor.requires_grad_(place.requires_grad))
        else:  # The graph may write to it, which autograd refuses for a leaf.
            with torch.enable_grad():
                handed.append(_Inner.apply(tensor.requires_grad_()))  # type: ignore[no-untyped-call]
    return handed


class _Inner(torch.autograd.Function):
    """The same memory, as a tensor that is neither a leaf nor a view."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.data

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def gradients(
    outputs: Sequence[torch.Tensor], weights: Sequence[torch.Tensor | None], sources: Sequence[torch.Tensor]
) -> list[torch.Tensor | None]:
    """Of each source that takes one. A source that comes twice has its gradient once."""
    given = [(out, weight) for out, weight in zip(outputs, weights, strict=True) if weight is not None]
    given = [(out, weight.to(out.device, out.dtype)) for out, weight in given if out.requires_grad]
    asked = {id(source): source for source in sources if source.requires_grad}
    if not given or not asked:
        return [None] * len(sources)
    ends, seeds = zip(*given, strict=True)
    taken = torch.autograd.grad(ends, list(asked.values()), seeds, retain_graph=True, allow_unused=True)
    found = dict(zip(asked, taken, strict=True))
    return [found.pop(id(source), None) for source in sources]
