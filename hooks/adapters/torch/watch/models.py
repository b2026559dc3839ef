"""The parameters and buffers of the modules that a program calls, and their names. It keeps none alive."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from opscope.hooks.adapters.torch.interceptor import ADAPTER as INTERCEPTOR
from opscope.hooks.frameworks.training import Holder
from opscope.hooks.ops.op import Site
from opscope.hooks.recording.module_paths import ModulePaths

_LARGEST_BUFFER = 1 << 20  # Larger ones are tables and masks, which are too dear to copy at each call.
_MOST_SEARCHES = 4
_NO_HOLDER = Holder("", "(no module)")


class Parts(NamedTuple):
    """Of one module. Walking it at each call would cost more than all the rest."""

    parameters: list[torch.Tensor]
    buffers: list[tuple[dict[str, Any], str]]
    devices: set[torch.device]
    owner: weakref.ref[torch.nn.Module]


class Name(NamedTuple):
    holder: Holder
    text: str
    module_type: str

    def at(self, site: Site) -> Site:
        return site._replace(
            module=self.holder.path if self.module_type else "", module_type=self.module_type
        )


class Models:
    def __init__(self) -> None:
        self._paths = ModulePaths()
        self._parts: weakref.WeakKeyDictionary[torch.nn.Module, Parts] = weakref.WeakKeyDictionary()
        self._labels: weakref.WeakKeyDictionary[torch.nn.Module, str] = weakref.WeakKeyDictionary()
        self._searches = 0

    def parts_of(self, module: torch.nn.Module) -> Parts:
        parts = self._parts.get(module)
        if parts is None:
            self._paths.place_of(INTERCEPTOR.submodules, module)
            parameters: list[torch.Tensor] = list(module.parameters())
            buffers = [(each._buffers, name) for each in module.modules() for name in each._buffers]
            devices = {each.device for each in parameters if not (each.is_cpu or each.is_meta)}
            owner = weakref.ref(self._paths.root_of(module))
            parts = self._parts[module] = Parts(parameters, buffers, devices, owner)
        return parts

    def forget_parts(self) -> None:
        """A module has gained parameters."""
        self._parts.clear()

    def names_of(self, parameters: Sequence[torch.Tensor]) -> list[Name]:
        """A parameter that no module holds is named by its position."""
        wanted = set(map(id, parameters))
        names = self._names([parts.owner() for parts in self._parts.values()], wanted)
        if len(names) < len(wanted) and self._searches < _MOST_SEARCHES:  # Compiled code calls no module.
            self._searches += 1
            names = self._names(living(torch.nn.Module), wanted) | names
        unnamed = (Name(_NO_HOLDER, f"parameter {n}", "") for n in range(len(parameters)))
        return [names.get(id(each), other) for each, other in zip(parameters, unnamed, strict=True)]

    def _names(self, modules: Sequence[Any], wanted: set[int]) -> dict[int, Name]:
        inner = {id(child) for each in modules for _, child in _descendants(each)}
        names: dict[int, Name] = {}
        for model in {id(each): each for each in modules if id(each) not in inner}.values():
            for path, module in [("", model), *_descendants(model)]:
                for name, parameter in getattr(module, "__dict__", {}).get("_parameters", {}).items():
                    if id(parameter) in wanted and id(parameter) not in names:
                        holder = Holder(self._label(model), path)
                        names[id(parameter)] = Name(
                            holder, f"{path}.{name}".lstrip("."), type(module).__name__
                        )
        return names

    def _label(self, model: torch.nn.Module) -> str:
        """Its class, with a number if another living model has that too."""
        if model not in self._labels:
            kind, taken = type(getattr(model, "_orig_mod", model)).__name__, set(self._labels.values())
            labels = (kind, *(f"{kind} {number}" for number in range(2, len(taken) + 2)))
            self._labels[model] = next(label for label in labels if label not in taken)
        return self._labels[model]


def copied_buffers(parts: Parts) -> list[tuple[dict[str, Any], str, torch.Tensor]]:
    """A forward pass may change them, and its replay must start from what it found."""
    return [
        (holder, name, buffer.detach().clone())
        for holder, name in parts.buffers
        if type(buffer := holder.get(name)) is torch.Tensor
        and buffer.numel() * buffer.element_size() <= _LARGEST_BUFFER
    ]


def living(kind: type | tuple[type, ...]) -> list[Any]:
    """Every such object in the process. It takes tenths of a second."""
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def _descendants(module: Any) -> Iterator[tuple[str, Any]]:
    return iter(INTERCEPTOR.submodules(module))
