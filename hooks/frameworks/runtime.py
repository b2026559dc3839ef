"""The part of an adapter that deals with a framework's process-wide state."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from opscope.hooks.frameworks.registry import Part


class Runtime(Part, ABC):
    """`device` is always the local name: `cpu`, or `cuda:0` whichever card it is."""

    module = "runtime"

    @abstractmethod
    def bind(self, device: str, threads: int) -> None:
        """Points the framework at a worker's device. Called once, as soon as it has been imported."""

    @abstractmethod
    def state(self) -> Any:
        """The global settings that a request might change. Taken and compared after every request."""

    @abstractmethod
    def restore(self, state: Any) -> None:
        """Puts back what `state` returned."""

    @abstractmethod
    def synchronize(self, device: str) -> None:
        """Waits for the work that has been queued on the device."""

    @abstractmethod
    def poisoned(self, device: str) -> bool:
        """Whether an error has left the device unusable by this process."""

    @abstractmethod
    def versions(self) -> dict[str, str]:
        """The versions of the framework and of the device libraries under it, by name."""
