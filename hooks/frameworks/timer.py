"""The part of an adapter that timing needs: the device's clock, memory use, and undoing a call."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from opscope.hooks.frameworks.registry import Part

Stopwatch = Callable[[Callable[[], Any]], float]
"""Makes a call once, and gives the seconds that it took."""


class Saved(Protocol):
    """An argument as it was before the first call."""

    def changed(self) -> bool: ...

    def restore(self) -> None:
        """Puts it back in place, so that whoever holds the argument sees the old state."""


class Timer(Part, ABC):
    module = "timer"

    def stopwatch(self, local_device: str) -> Stopwatch | None:
        """One that reads the device's own clock and starts with a cold cache, if the device has a clock."""
        return None

    @abstractmethod
    def watch_memory(self, local_device: str, report: Callable[[int], None]) -> AbstractContextManager[None]:
        """Reports the most bytes that the framework held on the device in the block, beyond those before.

        Reports nothing if it cannot tell.
        """

    @abstractmethod
    def save(self, tensor: Any) -> Iterable[Saved]:
        """Copies of what a call could change in one of the framework's tensors."""
