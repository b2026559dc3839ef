"""Takes a call apart: its tensors in argument order, and a template of the rest."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

import numpy as np

from opscope.hooks.frameworks.reader import TensorReader
from opscope.hooks.ops.arguments import Opaque, TensorSlot
from opscope.hooks.serialization.decoded import fields_of

Found = list[tuple[TensorReader, Any]]
"""Tensors, each with the reader of its framework."""

_PLAIN = frozenset({type(None), bool, int, float, complex, str, type(...)})
_DEEPEST = 8
_MOST_NUMBERS = 4096  # A longer list of them is data, as in `torch.tensor(rows)`, and the output shows it.


class Flattener:
    def __init__(self) -> None:
        self._readers: list[TensorReader] = []
        self._by_type: dict[type, TensorReader | None] = {}
        self._slots: dict[tuple[int, str], TensorSlot] = {}

    def add(self, reader: TensorReader) -> None:
        self._readers.append(reader)
        self._by_type.clear()

    def _reader_of(self, value: Any) -> TensorReader | None:
        """The reader of `value`'s framework, if it is a tensor."""
        kind = type(value)
        if kind not in self._by_type:
            self._by_type[kind] = next(
                (each for each in self._readers if each.tensors.is_tensor(value)), None
            )
        return self._by_type[kind]

    def flatten(self, values: Any, found: Found, depth: int = 0) -> list[Any]:
        """The templates of `values`. Their tensors are added to `found`."""
        templates = []
        for value in values:
            kind = type(value)
            if kind in _PLAIN:
                templates.append(value)
            elif reader := self._by_type.get(kind) or self._reader_of(value):
                key = (len(found), reader.framework)
                templates.append(self._slots.get(key) or self._slots.setdefault(key, TensorSlot(*key)))
                found.append((reader, value))
            else:
                templates.append(self._flatten_other(value, found, depth + 1))
        return templates

    def outputs(self, result: Any) -> Found:
        """The tensors in a call's result."""
        if reader := self._by_type.get(type(result)):
            return [(reader, result)]
        found: Found = []
        self._collect(result, found, 0)
        return found

    def _collect(self, value: Any, found: Found, depth: int) -> None:
        if type(value) in _PLAIN:
            return
        # As an argument a NumPy scalar is a number, but as a result it is all that a reduction gives.
        if reader := self._reader_of(np.empty(0) if isinstance(value, np.generic) else value):
            found.append((reader, value))
        elif depth < _DEEPEST:
            for item in value if isinstance(value, tuple | list) else (_named(value) or {}).values():
                self._collect(item, found, depth + 1)

    def _flatten_other(self, value: Any, found: Found, depth: int) -> Any:
        if depth > _DEEPEST:
            return Opaque(type(value).__name__)
        if isinstance(value, tuple):
            return tuple(self.flatten(value, found, depth))
        if isinstance(value, list):
            return Opaque("list") if _is_data(value) else self.flatten(value, found, depth)
        if isinstance(value, slice):
            return slice(*self.flatten((value.start, value.stop, value.step), found, depth))
        if (named := _named(value)) is not None:
            keys = (key if type(key) in _PLAIN else repr(key) for key in named)
            return dict(zip(keys, self.flatten(named.values(), found, depth), strict=True))
        for reader in self._readers:
            if constant := reader.tensors.constant(value):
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
