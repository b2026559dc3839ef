"""What named tuples, dataclasses and model outputs are decoded as.

The receiver never imports a class by a name that it was sent, so these stand in for the sender's classes.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from typing import Any


class Fields:
    """A dataclass's fields, as attributes. Equal to a dataclass of the same name and values."""

    __slots__ = ("__dict__", "_type_name")

    def __init__(self, type_name: str, values: dict[str, Any]) -> None:
        self._type_name = type_name
        self.__dict__.update(values)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Fields) and not dataclasses.is_dataclass(other):
            return NotImplemented
        return fields_of(self) == fields_of(other)

    def __hash__(self) -> int:
        """As a frozen dataclass's, so that one finds its stand-in among a dict's keys."""
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        return f"{self._type_name}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


class Output(dict[str, Any]):
    """A Hugging Face output: read by attribute, by key or by position. Fields that are None have no key."""

    def __init__(self, type_name: str, values: dict[str, Any]) -> None:
        super().__init__((name, value) for name, value in values.items() if value is not None)
        self._type_name = type_name
        self._names = tuple(values)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._names:
            raise AttributeError(f"this output has no field {name!r}")
        return self.get(name)

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())

    def __repr__(self) -> str:
        return repr(Fields(*fields_of(self)))


def fields_of(value: Any) -> tuple[str, dict[str, Any]]:
    """The type name and the fields of a dataclass, or of its stand-in."""
    if isinstance(value, Fields):
        return value._type_name, vars(value)
    if isinstance(value, Output):
        return value._type_name, {name: value.get(name) for name in value._names}
    names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    return type(value).__name__, {name: getattr(value, name) for name in names}


@functools.lru_cache(maxsize=256)
def named_tuple(type_name: str, names: tuple[str, ...]) -> Any:
    """`namedtuple` refuses or renames whatever is not a plain identifier."""
    return collections.namedtuple(type_name, names, rename=True)
