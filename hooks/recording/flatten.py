"""Takes a call apart: its tensors in argument order, and a template of the rest."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

import numpy as np

from opscope.hooks.frameworks.interceptor import Interceptor
from opscope.hooks.ops.arguments import Opaque, TensorSlot
from opscope.hooks.serialization.decoded import fields_of

Found = list[tuple[Interceptor, Any]]
"""Tensors, each with the interceptor of its framework."""

_PLAIN = frozenset({type(None), bool, int, float, complex, str, type(...)})
_DEEPEST = 8
_MOST_NUMBERS = 4096  # A longer list of them is data, as in `torch.tensor(rows)`, and the output shows it.


class Templates:
    def __init__(self) -> None:
        self.interceptors: list[Interceptor] = []
        self._by_type: dict[type, Interceptor | None] = {}
        self._by_name: dict[str, Interceptor] = {}
        self._slots: dict[tuple[int, str], TensorSlot] = {}

    def add(self, interceptor: Interceptor) -> None:
        self.interceptors.append(interceptor)
        self._by_name[interceptor.framework] = interceptor
        self._by_type.clear()

    def interceptor_of(self, value: Any) -> Interceptor | None:
        """The interceptor of `value`'s framework, if it is a tensor."""
        kind = type(value)
        if kind not in self._by_type:
            owners = (each for each in self.interceptors if issubclass(kind, each.tensor_types))
            self._by_type[kind] = next(owners, None)
        return self._by_type[kind]

    def leading(self, framework: str | None, found: Found) -> Interceptor:
        """The interceptor of `framework`. With None, the tensors', where NumPy gives way to any other."""
        if framework is not None:
            return self._by_name[framework]
        plain = self.interceptors[0]
        return next((interceptor for interceptor, _ in found if interceptor is not plain), plain)

    def of_all(self, values: Any, found: Found, depth: int = 0) -> list[Any]:
        """The templates of `values`. Their tensors are added to `found`."""
        templates = []
        for value in values:
            kind = type(value)
            if kind in _PLAIN:
                templates.append(value)
            elif interceptor := self._by_type.get(kind) or self.interceptor_of(value):
                key = (len(found), interceptor.framework)
                templates.append(self._slots.get(key) or self._slots.setdefault(key, TensorSlot(*key)))
                found.append((interceptor, value))
            else:
                templates.append(self._of_other(value, found, depth + 1))
        return templates

    def outputs(self, result: Any) -> Found:
        """The tensors in a call's result."""
        if interceptor := self._by_type.get(type(result)):
            return [(interceptor, result)]
        found: Found = []
        self._collect(result, found, 0)
        return found

    def _collect(self, value: Any, found: Found, depth: int) -> None:
        if type(value) in _PLAIN:
            return
        # As an argument a NumPy scalar is a number, but as a result it is all that a reduction gives.
        if interceptor := self.interceptor_of(np.empty(0) if isinstance(value, np.generic) else value):
            found.append((interceptor, value))
        elif depth < _DEEPEST:
            for item in value if isinstance(value, tuple | list) else (_named(value) or {}).values():
                self._collect(item, found, depth + 1)

    def _of_other(self, value: Any, found: Found, depth: int) -> Any:
        if depth > _DEEPEST:
            return Opaque(type(value).__name__)
        if isinstance(value, tuple):
            return tuple(self.of_all(value, found, depth))
        if isinstance(value, list):
            return Opaque("list") if _is_data(value) else self.of_all(value, found, depth)
        if isinstance(value, slice):
            return slice(*self.of_all((value.start, value.stop, value.step), found, depth))
        if (named := _named(value)) is not None:
            keys = (key if type(key) in _PLAIN else repr(key) for key in named)
            return dict(zip(keys, self.of_all(named.values(), found, depth), strict=True))
        for interceptor in self.interceptors:
            if constant := interceptor.constant(value):
                return constant
        if isinstance(value, np.generic) and type(value.item()) in _PLAIN:
            return value.item()
        if isinstance(value, bytes) and len(value) <= _MOST_NUMBERS:
            return bytes(value)
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, int | float):
            return int(value) if isinstance(value, int) else float(value)
        return Opaque(str(value) if isinstance(value, enum.Enum) else type(value).__name__)


def _named(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    return fields_of(value)[1] if dataclasses.is_dataclass(type(value)) else None


def _is_data(rows: list[Any]) -> bool:
    count, first = 1, rows
    for _ in range(_DEEPEST):
        if type(first) is not list or not first:
            break
        count, first = count * len(first), first[0]
    return count > _MOST_NUMBERS and type(first) in _PLAIN
