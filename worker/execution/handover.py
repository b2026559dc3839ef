"""Hands a worker's process from one client to the next, so that neither changes the other's numbers.

`Isolation` puts the common settings back after every request. This looks much further, and so only when the
client changes. What a client has changed is set aside, and applied again when that client returns.
"""

from __future__ import annotations

import contextlib
import os
import random
import resource
import signal
import socket
import sys
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import psutil

from opscope.hooks.frameworks.client_state import ClientState, Setting
from opscope.worker.execution.leftovers import Leftovers
from opscope.worker.execution.namespaces import Change, Namespaces


class Unusable(Exception):
    """A job has left something that cannot be undone, so the process must not serve another client."""


class _SetAside(NamedTuple):
    changes: list[Change]
    random_states: dict[ClientState, Any]


class Handover:
    """The process as it is when this is made is what every client starts from."""

    def __init__(self) -> None:
        self._states: list[ClientState] = []
        self._baseline: dict[str, Any] = {}
        self._set_aside: dict[int, _SetAside] = {}
        self._namespaces = Namespaces()
        self._leftovers = Leftovers()
        self.add(_ProcessState())

    def add(self, state: ClientState) -> None:
        """For a framework that has just been imported."""
        self._states.append(state)
        self._baseline |= _read(state.settings())
        self._namespaces.add_new_modules(private_too=True)

    @contextlib.contextmanager
    def keeping_changes(self) -> Iterator[None]:
        """What the block does to the process's own settings holds for every client."""
        before = _read(_PROCESS_SETTINGS)
        yield
        self._baseline |= {name: now for name, now in _read(_PROCESS_SETTINGS).items() if now != before[name]}

    def leave(self, client: int) -> bool:
        """Undoes what the client has done. Says whether its modules must run again. Raises `Unusable`."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return self._leave(client)
        except Unusable:
            raise
        except Exception as error:
            raise Unusable(f"a state that could not be undone ({error!r})") from error

    def enter(self, client: int) -> None:
        changes, random_states = self._set_aside.pop(client, _SetAside([], {}))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for state in self._states:
                state.set_random_state(random_states.get(state))
            for change in changes:
                change.write(change.new)

    def forget(self, client: int) -> None:
        self._set_aside.pop(client, None)

    def _leave(self, client: int) -> bool:
        if leftover := self._leftovers.find():
            raise Unusable(leftover)
        must_run_again = any([state.drop_user_code() for state in self._states])  # noqa: C419  # All of them.
        changes = self._namespaces.changes()
        for change in changes:
            change.write(change.old)
        if patched := self._namespaces.add_new_modules():
            raise Unusable(f"a patch of {patched[0]}")
        for state in self._states:
            changes += self._undo_settings(state.settings())
            if leftover := state.leftover():
                raise Unusable(leftover)
        # Modules that run again patch again, and would wrap their own earlier patches.
        kept = [] if must_run_again else changes
        self._set_aside[client] = _SetAside(kept, {state: state.random_state() for state in self._states})
        return must_run_again

    def _undo_settings(self, settings: Mapping[str, Setting]) -> list[Change]:
        changes = []
        for name, (read, write, default) in settings.items():
            if (new := read()) != (old := self._baseline.get(name, default)):
                if write:
                    write(old)
                    changes.append(Change(write, old, new))
                if read() != old:
                    raise Unusable(f"a change to {name}")
        return changes


class _ProcessState(ClientState):
    def settings(self) -> Mapping[str, Setting]:
        return _PROCESS_SETTINGS

    def random_state(self) -> Any:
        return random.getstate()

    def set_random_state(self, state: Any) -> None:
        if state is None:
            random.seed()
        else:
            random.setstate(state)


def _read(settings: Mapping[str, Setting]) -> dict[str, Any]:
    return {name: setting.read() for name, setting in settings.items()}


def _set_affinity(cores: set[int]) -> None:
    """Of every thread, since those that were started meanwhile have inherited the job's."""
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)


def _rounding(step: float = sys.float_info.epsilon) -> tuple[float, float]:
    """Differs for each of the processor's rounding modes."""
    return 1.0 + step * 0.75, -1.0 - step * 0.75


_PROCESS_SETTINGS = {
    "the CPU affinity": Setting(lambda: os.sched_getaffinity(0), _set_affinity),
    "the priority": Setting(partial(os.getpriority, os.PRIO_PROCESS, 0)),
    "the rounding mode": Setting(_rounding),
    "the blocked signals": Setting(
        partial(signal.pthread_sigmask, signal.SIG_BLOCK, ()),
        partial(signal.pthread_sigmask, signal.SIG_SETMASK),
    ),
    "the switch interval": Setting(sys.getswitchinterval, sys.setswitchinterval),
    "the sockets' timeout": Setting(socket.getdefaulttimeout, socket.setdefaulttimeout),
    **{
        name: Setting(partial(resource.getrlimit, kind), partial(resource.setrlimit, kind))
        for name, kind in vars(resource).items()
        if name.startswith("RLIMIT_")
    },
}
