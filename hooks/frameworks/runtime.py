"""The part of an adapter that deals with a framework's process-wide state."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, final

from opscope.hooks.frameworks.client_state import ClientState
from opscope.hooks.frameworks.registry import Part


class Runtime(Part, ABC):
    """`device` is always the local name: `cpu`, or `cuda:0` whichever card it is."""

    module = "runtime"

    def bind(self, device: str, threads: int) -> None:
        """Points the framework at a worker's device. Called once, as soon as it has been imported."""

    def select(self, device: str) -> bool:
        """Makes a device that an init file has registered the current one. False if there is none such."""
        return False

    @abstractmethod
    def state(self) -> Any:
        """The global settings that a request might change. Taken and compared after every request."""

    @abstractmethod
    def restore(self, state: Any) -> None:
        """Puts back what `state` returned."""

    def client_state(self, device: str) -> ClientState:
        """Called once on a worker, before a job can have used the framework."""
        return ClientState()

    def synchronize(self, device: str) -> None:
        """Waits for the work that has been queued on the device."""

    @final
    def poisoned(self, device: str) -> bool:
        """Whether an error has left the device unusable by this process."""
        # An ordinary error of a queued op is raised once. A device that has failed keeps raising.
        with suppress(Exception):
            self.synchronize(device)
        try:
            self.synchronize(device)
        except RuntimeError:
            return True
        return False

    def too_old(self) -> str:
        """Why this version's ops can be neither recorded nor replayed. Empty if they can."""
        return ""

    def precision(self, inputs: list[Any]) -> Mapping[str, Any]:
        """The settings that lower the precision of an op on `inputs` now. See `Record.precision`."""
        return {}

    @abstractmethod
    def versions(self) -> dict[str, str]:
        """The versions of the framework and of the device libraries under it. Starts no device."""
