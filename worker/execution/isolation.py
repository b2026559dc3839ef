"""The settings of a worker's process that a request might change, and how each is put back."""

from __future__ import annotations

import contextlib
import copy
import gc
import logging
import os
import resource
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from opscope.hooks.frameworks.registry import FRAMEWORKS, adapter, provides
from opscope.hooks.frameworks.runtime import Runtime
from opscope.hooks.import_watch import around_import
from opscope.worker.devices import Device
from opscope.worker.execution.handover import Handover

State = dict[str, Any]

_RESOURCES = (resource.RLIMIT_AS, resource.RLIMIT_CPU, resource.RLIMIT_DATA, resource.RLIMIT_FSIZE)


def _read() -> State:
    """The settings themselves, not copies. In one expression, because it follows every request."""
    multiprocessing = sys.modules.get("multiprocessing")
    return {
        "environment": os.environ._data,  # type: ignore[attr-defined]  # Saves decoding every variable.
        "path": sys.path,
        "argv": sys.argv,
        "streams": (sys.stdin, sys.stdout, sys.stderr),
        "warnings": warnings.filters,
        "log levels": (logging.root.level, logging.root.manager.disable),
        "log handlers": logging.root.handlers,
        "recursion limit": sys.getrecursionlimit(),
        "garbage collection": gc.isenabled(),
        "start method": multiprocessing and multiprocessing.get_start_method(allow_none=True),
    }


def _set_environment(variables: dict[bytes, bytes]) -> None:
    for name in os.environb.keys() - variables.keys():
        del os.environb[name]
    os.environb.update(variables)


def _set_warning_filters(filters: list[Any]) -> None:
    warnings.resetwarnings()
    warnings.filters[:] = filters  # type: ignore[index]


def _set_log_levels(levels: tuple[int, int]) -> None:
    logging.root.setLevel(levels[0])
    logging.disable(levels[1])


def _set_start_method(method: str | None) -> None:
    __import__("multiprocessing").set_start_method(method, force=True)


def _set_streams(streams: tuple[Any, Any, Any]) -> None:
    sys.stdin, sys.stdout, sys.stderr = streams


_WRITERS: dict[str, Callable[[Any], object]] = {
    "environment": _set_environment,
    "path": lambda path: setattr(sys, "path", path[:]),
    "argv": lambda argv: setattr(sys, "argv", argv[:]),
    "streams": _set_streams,
    "warnings": _set_warning_filters,
    "log levels": _set_log_levels,
    "log handlers": lambda handlers: setattr(logging.root, "handlers", handlers[:]),
    "recursion limit": sys.setrecursionlimit,
    "garbage collection": lambda on: gc.enable() if on else gc.disable(),
    "start method": _set_start_method,
}


def undo_takeovers() -> Callable[[], None]:
    """Gives a function that puts back, as it is now, what costs too much to look at after every request."""
    # A handler that was set from C reads as None, and cannot be set again.
    handlers = {n: handler for n in signal.valid_signals() if (handler := signal.getsignal(n)) is not None}
    limits = {kind: resource.getrlimit(kind) for kind in _RESOURCES}
    streams = {number: os.dup(number) for number in (1, 2)}
    trace, profile = sys.gettrace(), sys.getprofile()
    os.umask(mask := os.umask(0o077))

    def undo() -> None:
        for timer in (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF):
            signal.setitimer(timer, 0)
        for number, handler in handlers.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)
        for kind, limit in limits.items():
            with contextlib.suppress(ValueError):  # Only root may raise a hard limit again.
                resource.setrlimit(kind, limit)
        for stream, copied in streams.items():
            os.dup2(copied, stream)
        sys.settrace(trace)
        sys.setprofile(profile)
        os.umask(mask)

    return undo


class Isolation:
    """Knows the settings that every request starts from, and binds each framework as it is imported."""

    def __init__(self, device: Device) -> None:
        self.runtimes: dict[str, Runtime] = {}
        self._device = device
        self._handover: Handover | None = None
        self.baseline = self.state()
        for framework in FRAMEWORKS:
            if provides(framework, Runtime):
                around_import(framework, partial(self._importing, framework))

    def start_serving(self) -> Handover:
        """Takes the process as it is now, after its init file, as the baseline."""
        self.baseline = self.state()
        self._handover = Handover()
        for runtime in self.runtimes.values():
            self._handover.add(runtime.client_state(self._device.local_name))
        return self._handover

    def current(self) -> State:
        """Good for a comparison only: it changes with the settings."""
        state = _read()
        for framework, runtime in self.runtimes.items():
            state[framework] = runtime.state()
        return state

    def state(self) -> State:
        return {name: copy.copy(value) for name, value in self.current().items()}

    def restore(self, state: State) -> None:
        current = self.current()
        for name, value in state.items():
            if current[name] != value:
                (_WRITERS.get(name) or self.runtimes[name].restore)(value)

    def changes(self) -> State:
        return {name: value for name, value in self.state().items() if value != self.baseline[name]}

    @contextlib.contextmanager
    def _importing(self, framework: str) -> Iterator[None]:
        """A framework stays imported, so what its import changes has to outlast the request."""
        before = self.state()
        with self._handover.keeping_changes() if self._handover else contextlib.nullcontext():
            yield
            runtime = adapter(framework, Runtime)
            runtime.bind(self._device.local_name, self._device.threads)
        if self._handover:
            self._handover.add(runtime.client_state(self._device.local_name))
        self.runtimes = {**self.runtimes, framework: runtime}
        after = self.state()
        kept = {**self.baseline, framework: after[framework]}
        kept["environment"] = kept["environment"] | dict(
            after["environment"].items() - before["environment"].items()
        )
        kept["path"] = kept["path"] + [entry for entry in after["path"] if entry not in before["path"]]
        added = [entry for entry in after["warnings"] if entry not in before["warnings"]]
        kept["warnings"] = added + kept["warnings"]
        self.baseline = kept
