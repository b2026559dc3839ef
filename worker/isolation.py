"""The settings of a worker's process that a request might change, and how each is put back."""

from __future__ import annotations

import contextlib
import gc
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from opscope.hooks.adapters import FRAMEWORKS, adapter, provides
from opscope.hooks.adapters.runtime import Runtime
from opscope.hooks.import_watch import around_import
from opscope.worker.devices import Device

State = dict[str, Any]


def _environment() -> dict[bytes, bytes]:
    # Going through the mapping would decode every variable, which takes longer than a small request.
    encoded: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
    return encoded.copy()


def _set_environment(variables: dict[bytes, bytes]) -> None:
    for name in os.environb.keys() - variables.keys():
        del os.environb[name]
    os.environb.update(variables)


def _set_warning_filters(filters: list[Any]) -> None:
    warnings.resetwarnings()
    warnings.filters[:] = filters  # type: ignore[index]


def _set_logging(state: tuple[int, int, list[logging.Handler]]) -> None:
    level, disabled, logging.root.handlers[:] = state
    logging.root.setLevel(level)
    logging.disable(disabled)


def _start_method() -> str | None:
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing.get_start_method(allow_none=True) if multiprocessing else None


def _set_start_method(method: str | None) -> None:
    __import__("multiprocessing").set_start_method(method, force=True)


def _set_streams(streams: tuple[Any, Any, Any]) -> None:
    sys.stdin, sys.stdout, sys.stderr = streams


_SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
    "environment": (_environment, _set_environment),
    "path": (lambda: sys.path[:], lambda path: setattr(sys, "path", path[:])),
    "argv": (lambda: sys.argv[:], lambda argv: setattr(sys, "argv", argv[:])),
    "streams": (lambda: (sys.stdin, sys.stdout, sys.stderr), _set_streams),
    "warnings": (lambda: warnings.filters[:], _set_warning_filters),
    "logging": (
        lambda: (logging.root.level, logging.root.manager.disable, logging.root.handlers[:]),
        _set_logging,
    ),
    "recursion limit": (sys.getrecursionlimit, sys.setrecursionlimit),
    "garbage collection": (gc.isenabled, lambda on: gc.enable() if on else gc.disable()),
    "start method": (_start_method, _set_start_method),
}


class Isolation:
    """Knows the settings that every request starts from, and binds each framework as it is imported."""

    def __init__(self, device: Device) -> None:
        self.runtimes: list[Runtime] = []
        self._device = device
        self._settings = dict(_SETTINGS)
        self.baseline = self.state()
        for framework in FRAMEWORKS:
            if provides(framework, Runtime):
                around_import(framework, partial(self._importing, framework))

    def state(self) -> State:
        return {name: read() for name, (read, _) in self._settings.items()}

    def restore(self, state: State) -> None:
        for name, value in state.items():
            read, write = self._settings[name]
            if read() != value:
                write(value)

    def changes(self) -> State:
        return {name: value for name, value in self.state().items() if value != self.baseline[name]}

    @contextlib.contextmanager
    def _importing(self, framework: str) -> Iterator[None]:
        """A framework stays imported, so what its import changes has to outlast the request."""
        before = self.state()
        yield
        runtime = adapter(framework, Runtime)
        runtime.bind(self._device.local_name, self._device.threads)
        self.runtimes.append(runtime)
        self._settings = {**self._settings, framework: (runtime.state, runtime.restore)}
        after = self.state()
        kept = {**self.baseline, framework: after[framework]}
        kept["environment"] = kept["environment"] | dict(
            after["environment"].items() - before["environment"].items()
        )
        kept["path"] = kept["path"] + [entry for entry in after["path"] if entry not in before["path"]]
        added = [entry for entry in after["warnings"] if entry not in before["warnings"]]
        kept["warnings"] = added + kept["warnings"]
        self.baseline = kept
