"""The part of an adapter that knows the settings by which a framework chooses a kernel for a call."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from opscope.hooks.frameworks.registry import Part, adapter, provides

Positions = Mapping[str, bool | int]
"""Switches by their dotted names: of an attribute to set, or of a function that takes the value."""


class Switches(Part):
    """As it stands, it serves a framework that has none."""

    module = "switches"

    def read(self) -> Positions:
        """Those that are not at their defaults now."""
        return {}

    def in_force(self, positions: Positions) -> AbstractContextManager[Any]:
        """Inside it, these are set and all others are at their defaults."""
        return nullcontext()

    def flipped(self, positions: Positions, device: str) -> Iterator[tuple[str, Positions]]:
        """Each way to move one switch that bears on this kind of device, in words and as new positions."""
        return iter(())

    def autocast(self, dtype: str, device: str) -> AbstractContextManager[Any]:
        return nullcontext()


def switches_of(framework: str) -> Switches:
    return adapter(framework, Switches) if provides(framework, Switches) else Switches()
