"""Takes norms on the device without waiting for it, and reads many of them with one wait."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from opscope.hooks.adapters.torch.watch.contents import dense

_WIDER = {torch.float16: torch.float32}  # The norm of finite values may be past their range.


class Measure(NamedTuple):
    """Some numbers that are still on their device, each under a key."""

    keys: list[int]
    values: Sequence[torch.Tensor]
    """Scalars, all on one device."""


def norms_of(keys: Sequence[int], tensors: Sequence[torch.Tensor]) -> list[Measure]:
    groups: dict[tuple[torch.device, torch.dtype], tuple[list[int], list[torch.Tensor]]] = {}
    for key, tensor in zip(keys, tensors, strict=True):
        if type(tensor) is not torch.Tensor or tensor.requires_grad or tensor.layout is not torch.strided:
            tensor = dense(tensor).detach()
        if (group := groups.get(kind := (tensor.device, tensor.dtype))) is None:
            group = groups[kind] = [], []
        group[0].append(key)
        group[1].append(tensor)
    return [
        Measure(own, torch._foreach_norm(alike, 2, _WIDER.get(dtype)))
        for (_, dtype), (own, alike) in groups.items()
    ]


def read(sets: Sequence[Sequence[Measure]]) -> list[dict[int, float]]:
    """The numbers of each set by their keys. It waits once for each device."""
    by_device: dict[torch.device, list[tuple[dict[int, float], Measure]]] = defaultdict(list)
    results: list[dict[int, float]] = [{} for _ in sets]
    for result, measures in zip(results, sets, strict=True):
        for measure in measures:
            by_device[measure.values[0].device].append((result, measure))
    for waiting in by_device.values():
        with torch._C._DisableAutocast():  # Its `stack` takes only some pairs of dtypes.
            values = iter(torch.stack([each for _, measure in waiting for each in measure.values]).tolist())
        for result, measure in waiting:
            result.update(zip(measure.keys, values, strict=False))
    return results
