"""Reaches the tensors in a call's arguments or its result, and the values in a tensor."""

from __future__ import annotations

import copy
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from opscope.hooks.adapters.torch.capture.distributed_tensors import local_part

_ATOMS = frozenset({type(None), bool, int, float, str, slice, torch.Size, torch.dtype, torch.device})
_PROGRAM = (torch.nn.Module, torch.optim.Optimizer, ModuleType)
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_DEEPEST = 6
_LONGEST = 4096  # A longer list holds numbers or samples, and is no batch of tensors.


def mapped(value: Any, change: Callable[[torch.Tensor], Any], depth: int = _DEEPEST) -> Any:
    """A copy of `value` with `change(tensor)` for each tensor. Objects that hold none are not copied."""
    kind = type(value)
    if kind in _ATOMS or not depth:
        return value
    if kind is tuple or kind is list:
        return value if len(value) > _LONGEST else kind([mapped(item, change, depth - 1) for item in value])
    if kind is dict:
        return (
            {key: mapped(item, change, depth - 1) for key, item in value.items()}
            if len(value) <= _LONGEST
            else value
        )
    if isinstance(value, torch.Tensor):
        return change(value)
    if not tensors_in(value, depth):
        return value
    if isinstance(value, tuple):
        items = mapped(tuple(value), change, depth)
        return tuple.__new__(kind, items) if hasattr(kind, "_fields") else kind(items)
    twin = copy.copy(value)
    if isinstance(value, dict):
        items = mapped(dict(value), change, depth)
        dict.update(twin, items)
        attributes = getattr(twin, "__dict__", {})  # A Hugging Face output holds each tensor there too.
        attributes.update({key: items[key] for key in items if key in attributes})
    elif isinstance(value, list):
        twin[:] = mapped(list(value), change, depth)
    else:
        vars(twin).update(mapped(vars(value), change, depth))
    return twin


def tensors_in(value: Any, depth: int = _DEEPEST) -> list[torch.Tensor]:
    if type(value) in _ATOMS or not depth:
        return []
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, (tuple, list)):
        items = value
    elif isinstance(value, dict):
        items = list(value.values())
    elif callable(value) or isinstance(value, _PROGRAM):
        return []
    else:
        items = list(getattr(value, "__dict__", {}).values())
        if any(isinstance(item, _PROGRAM) for item in items):  # A trainer, say, and not a batch.
            return []
    found: list[torch.Tensor] = []
    for item in items if len(items) <= _LONGEST else ():
        if type(item) is torch.Tensor:
            found.append(item)
        elif type(item) not in _ATOMS:
            found += tensors_in(item, depth - 1)
    return found


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The elements that this process stores."""
    if type(tensor) not in _PLAIN and (local := local_part(tensor)):
        tensor = local[0]
    if tensor.is_sparse:
        return tensor._values()
    return tensor if tensor.layout is torch.strided and not tensor.is_nested else tensor.values()


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    return dense(tensor).untyped_storage()


def is_sharded(tensor: torch.Tensor) -> bool:
    return type(tensor) not in _PLAIN and hasattr(tensor, "device_mesh")


def nonfinite_in(tensor: torch.Tensor) -> str:
    """`NaN`, `Inf` or nothing. It waits for the device."""
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.is_meta:
        return ""
    values = dense(tensor).detach()
    values = values.float() if values.itemsize == 1 else values
    return "NaN" if values.isnan().any() else "Inf" if values.isinf().any() else ""
