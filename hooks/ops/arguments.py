"""An op's arguments as plain data, with a slot where each tensor stood.

A template holds None, bools, numbers, strings, bytes, `...`, slices, tuples, lists, dicts and the three
classes below. That is enough to store a call, and to make it again in another process without pickle.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class TensorSlot:
    """Where the record's input number `index` was passed."""

    index: int
    framework: str

    def __repr__(self) -> str:
        return f"inputs[{self.index}]"


@dataclass(frozen=True, slots=True)
class Constant:
    """A value that a framework defines, such as `Constant("dtype", "float16")`.

    The kinds are `dtype`, `device`, `layout` and `memory_format`.
    """

    kind: str
    name: str

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True)
class Opaque:
    """Any other object, such as a random generator. Only its type's name is kept."""

    type_name: str

    def __repr__(self) -> str:
        return f"<{self.type_name}>"


def fill(template: Any, tensors: Sequence[Any], resolve: Callable[[Constant], Any]) -> Any:
    """The arguments that `template` stands for. Raises ValueError if it holds an `Opaque`."""
    if isinstance(template, TensorSlot):
        return tensors[template.index]
    if isinstance(template, Constant):
        return resolve(template)
    if isinstance(template, Opaque):
        raise ValueError(f"an argument of type {template.type_name} was not recorded")
    if isinstance(template, tuple | list):
        return type(template)(fill(item, tensors, resolve) for item in template)
    if isinstance(template, dict):
        return {key: fill(item, tensors, resolve) for key, item in template.items()}
    if isinstance(template, slice):
        return slice(*fill((template.start, template.stop, template.step), tensors, resolve))
    return template


def leaves(template: Any) -> Iterator[Any]:
    """Everything in `template` that is no container."""
    if isinstance(template, slice):
        template = (template.start, template.stop, template.step)
    elif isinstance(template, dict):
        template = tuple(template.values())
    if isinstance(template, tuple | list):
        for item in template:
            yield from leaves(item)
    else:
        yield template
