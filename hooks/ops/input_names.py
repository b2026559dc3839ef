"""The names of a call's tensors.

Records, findings and the JSON count a call's tensors by position: `input 2`. A person reads `the bias`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from opscope.hooks.ops.arguments import TensorSlot

_POSITION = re.compile(r"\b(?:[Ii]ts input|[Ii]nput) (\d+)\b(?! of \S+\.(?:forward|backward))")
_NOUN = re.compile(r"key|bias|[a-z]{3,}[a-rt-z]")
"""A name that reads as one thing after "the", as `x`, `out`, `indices` and `attn_mask` do not."""


def input_names(parameters: Sequence[str], template: Any) -> tuple[str, ...]:
    """One for each tensor in `(args, kwargs)`: `bias`, `tensors[1]`, or "" where `parameters` has none."""
    args, kwargs = template
    found = dict(
        each
        for name, value in (*zip(parameters, args, strict=False), *kwargs.items())
        for each in _slots(name, value)
        if name
    )
    return tuple(found.get(position, "") for position in range(max(found, default=-1) + 1))


def with_names(text: str, names: Sequence[str]) -> str:
    """`text`, with each `input N` that has a name replaced by that name."""

    def replacement(match: re.Match[str]) -> str:
        position = int(match[1])
        if position >= len(names) or not names[position]:
            return match[0]
        phrase = _phrase(names[position])
        return phrase[0].upper() + phrase[1:] if match[0][0].isupper() else phrase

    return _POSITION.sub(replacement, text)


def _slots(name: str, value: Any) -> Iterator[tuple[int, str]]:
    if isinstance(value, TensorSlot):
        yield value.index, name
    elif isinstance(value, tuple | list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _slots(f"{name}[{key!r}]", item)


def _phrase(name: str) -> str:
    if name == "other":
        return "the other operand"
    return f"the {name}" if _NOUN.fullmatch(name) else f"argument {name}"
