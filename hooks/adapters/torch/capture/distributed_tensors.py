"""Finds the plain tensor inside a DTensor or a collective's pending result. It never communicates."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from opscope.hooks.ops.record import Sharding


def local_part(tensor: Any) -> tuple[Any, Sharding | None] | None:
    """None for a tensor of any other type. `collective_call.py` has waited for a pending result."""
    if _is_a(tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
        return tensor.elem, None
    if not _is_a(tensor, "torch.distributed.tensor", "DTensor"):
        return None
    return tensor._local_tensor, sharding_of(tensor.shape, tensor.device_mesh, tensor.placements)


def sharding_of(shape: Sequence[int], mesh: Any, placements: Sequence[Any]) -> Sharding:
    coordinate = tuple(mesh.get_coordinate() or ())
    return Sharding(tuple(shape), tuple(map(_placement, placements)), tuple(mesh.shape), coordinate)


def _is_a(tensor: Any, module: str, name: str) -> bool:
    """These modules are slow to import, and a program that has such a tensor has imported them."""
    return isinstance(tensor, getattr(sys.modules.get(module), name, ()))


def _placement(placement: Any) -> str:
    if placement.is_replicate():
        return "replicate"
    if placement.is_partial():
        return f"partial({placement.reduce_op})"
    return f"{'strided_shard' if hasattr(placement, 'split_factor') else 'shard'}({placement.dim})"
