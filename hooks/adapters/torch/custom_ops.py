"""Pickles an op of `torch.library.custom_op`, which is no plain value: the dispatcher must know it."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Collection
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef


def defined_in_place(names: Collection[str]) -> list[CustomOpDef]:
    """The ops that no import defines, and that code with these names may reach as `torch.ops.space.name`."""
    return [
        op for op in list(OPDEFS.values()) if op._name in names and op._namespace in names and not _home(op)
    ]


def reduce_op(op: CustomOpDef) -> tuple[Any, ...]:
    if home := _home(op):
        return _registered, (home, op._qualname)
    kernels = {
        device: inspect.getclosurevars(inspect.unwrap(wrapper)).nonlocals["fn"]
        for device, wrapper in op._backend_fns.items()
    }
    tags = [tag.name for tag in getattr(op, "_tags", None) or ()]
    # The functions are its state, since a backward formula may call the op itself.
    functions = op._init_fn, kernels, op._abstract_fn, op._backward_fn, op._setup_context_fn, op._vmap_fn
    state = *functions, op._torch_dispatch_fns, _autocasts(op)
    return _declare, (op._namespace, op._name, op._schema, tags), state, None, None, _implement


def _home(op: CustomOpDef) -> Any:
    """The module whose import defines the op, if there is one."""
    module, name = getattr(op._init_fn, "__module__", ""), getattr(op._init_fn, "__qualname__", "<")
    return None if module in ("__main__", "__mp_main__") or "<" in name else sys.modules.get(module)


def _autocasts(op: CustomOpDef) -> dict[str, torch.dtype]:
    """Older PyTorch keeps one attribute for each of two devices, and 2.6 has none."""
    older = {device: getattr(op, f"_autocast_{device}_dtype", None) for device in ("cpu", "cuda")}
    return {device: dtype for device, dtype in getattr(op, "_autocast_dtype", older).items() if dtype}


def _registered(home: object, name: str) -> Any:
    """Unpickling `home` has imported it."""
    return OPDEFS[name]


def _declare(namespace: str, name: str, schema: str, tags: list[str]) -> CustomOpDef:
    """It takes the place of an earlier op of that name."""
    options: dict[str, Any] = {"tags": [getattr(torch.Tag, tag) for tag in tags]} if tags else {}
    return CustomOpDef(namespace, name, schema, _declare, **options)


def _implement(op: CustomOpDef, state: tuple[Any, ...]) -> None:
    op._init_fn, kernels, fake, backward, setup_context, vmap, subclass_rules, autocasts = state
    for device, kernel in kernels.items():
        op.register_kernel(device, kernel)
    if fake:
        op.register_fake(fake)
    if backward:
        op.register_autograd(backward, setup_context=setup_context)
    if vmap:
        op.register_vmap(vmap)
    for subclass, rule in subclass_rules.items():
        op.register_torch_dispatch(subclass, rule)
    for device, dtype in autocasts.items():
        op.register_autocast(device, dtype)
