"""Sets a worker up as a request's context asks: its modules, import path and working directory."""

from __future__ import annotations

import gc
import os
import shutil
import sys
import threading
from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar

from opscope.hooks.libraries import is_library
from opscope.worker.execution.isolation import Isolation, State, undo_takeovers
from opscope.worker.user_code.importer import UserModules, current_modules, forget_imports
from opscope.worker.user_code.wire import PREFIX, Context

_MOST_CLIENTS = 8
_MOST_CONTEXTS = 256


class Environment(ABC):
    modules: UserModules
    """Those of the client whose request it was last set for."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._contexts: dict[bytes, Context] = {}
        self._clients: dict[int, UserModules] = {}

    @abstractmethod
    def switch_to(self, client: int) -> None:
        """Called before each request. Raises `Unusable` if this process must not run it."""

    @abstractmethod
    def set(self, client: int, header: bytes) -> tuple[Context, int]:
        """Gives the header's context, and where it ends."""

    def add(self, header: bytes) -> tuple[Context, int]:
        """As `set`, for a stored value that the request needs."""
        digest, context, end = self._read(header)
        self.modules.enter(digest, context, lasting=True)
        return context, end

    @abstractmethod
    def note_imports(self) -> None:
        """Called when loading a request's code has imported some of the user's modules."""

    @abstractmethod
    def tidy(self) -> None:
        """Called after every request, even one that it was never set for."""

    def forget(self, client: int) -> None:
        """Lets go of a client's modules. Not during a request of that client."""
        if modules := self._clients.pop(client, None):
            shutil.rmtree(modules.mirror, ignore_errors=True)

    def _read(self, header: bytes) -> tuple[bytes, Context, int]:
        digest, length = PREFIX.unpack_from(header)
        end = PREFIX.size + length
        context = self._contexts.get(digest)
        if context is None:
            if len(self._contexts) >= _MOST_CONTEXTS:
                self._contexts.clear()
            context = self._contexts[digest] = Context.from_bytes(header[PREFIX.size : end])
        return digest, context, end

    def _enter_modules(self, client: int, digest: bytes, context: Context) -> None:
        modules = self._clients.pop(client, None)
        if modules is None:
            if len(self._clients) >= _MOST_CLIENTS:
                self.forget(next(iter(self._clients)))
            modules = UserModules(self._scratch / f"sources-{os.urandom(4).hex()}")
        self.modules = self._clients[client] = modules
        current_modules.set(modules)
        modules.enter(digest, context, lasting=False)


class ProcessEnvironment(Environment):
    """It stays up if a request leaves it as it found it, since the next often has the same context."""

    def __init__(self, scratch: Path, isolation: Isolation) -> None:
        super().__init__(scratch)
        self._isolation = isolation
        self._handover = isolation.start_serving()
        self._undo_takeovers = undo_takeovers()
        self._own_folder = os.getcwd()
        self._resident = set(sys.modules)
        self._client = 0
        """Whose changes the process holds, or 0."""
        self._used = False
        self._context: Context | None = None
        self._prefix, self._end = b"", 0  # How a header with that context starts, and where it ends there.
        self._state: State = {}
        self._module_count = 0

    def switch_to(self, client: int) -> None:
        if client != self._client:
            self._leave()
            if self._used:  # The first client keeps a seed that the init file has set.
                self._handover.enter(client)
            self._client, self._used = client, True

    def set(self, client: int, header: bytes) -> tuple[Context, int]:
        context = self._context
        if context is None or not header.startswith(self._prefix):
            digest, context, self._end = self._read(header)
            self._clear()
            self._prefix = header[: PREFIX.size]
            self._build(client, digest, context)
        try:
            os.chdir(context.folder)
        except OSError:
            choices = (f"{self.modules.mirror}{context.folder}", self._own_folder)
            os.chdir(next(filter(os.path.isdir, choices), self._scratch))
        return context, self._end

    def note_imports(self) -> None:
        self.modules.effects |= dict.fromkeys(self.modules.imported, self._isolation.changes())

    def tidy(self) -> None:
        if self._context and (
            self.modules.imported
            or len(sys.modules) != self._module_count
            or self._isolation.current() != self._state
        ):
            self._clear()

    def forget(self, client: int) -> None:
        if client == self._client:
            self._leave()
        self._handover.forget(client)
        if (modules := self._clients.get(client)) and modules.unload():
            gc.collect()  # A module is a cycle, and its globals may hold much of the device's memory.
        super().forget(client)

    def _leave(self) -> None:
        client, self._client = self._client, 0
        self._clear()
        if client and self._handover.leave(client) and (modules := self._clients.get(client)):
            modules.unload()

    def _build(self, client: int, digest: bytes, context: Context) -> None:
        self._context, self._state = context, {}  # If this fails, `tidy` will take it down.
        self._enter_modules(client, digest, context)
        if reused := [state for name, state in self.modules.effects.items() if name in self.modules.shown]:
            self._isolation.restore(reused[-1])  # The latest includes the earlier ones.
        first, others = self.modules.roots(context)
        sys.path[:] = dict.fromkeys((*first, *sys.path, *others))
        self._state, self._module_count = self._isolation.state(), len(sys.modules)

    def _clear(self) -> None:
        context, self._context = self._context, None
        if context is None:
            return
        self.modules.leave()
        baseline = self._isolation.baseline
        if len(sys.modules) != len(self._resident):
            added = [entry for entry in sys.path if entry not in baseline["path"]]
            if forget_imports(list(sys.modules.keys() - self._resident), [*added, context.folder]):
                self.modules.unload()  # They may hold code from those, and nothing would tell of an edit.
            self._resident = set(sys.modules)
            baseline["path"] += filter(is_library, added)  # A library's vendored packages.
        self._isolation.restore(baseline)
        self._undo_takeovers()


class ThreadEnvironment(Environment):
    """For a worker in someone else's process: it only makes modules importable.

    All such workers share `sys.modules`, so nothing is taken out of it while any of them runs a request.
    """

    _lock: ClassVar = threading.Lock()
    _running: ClassVar[dict[Environment, None]] = {}
    _entered: ClassVar[dict[UserModules, None]] = {}

    def switch_to(self, client: int) -> None:
        """The process is not this worker's to change."""

    def set(self, client: int, header: bytes) -> tuple[Context, int]:
        digest, context, end = self._read(header)
        with self._lock:
            self._running[self] = None
            self._enter_modules(client, digest, context)
            self._entered[self.modules] = None
        return context, end

    def note_imports(self) -> None:
        """The settings are not this worker's to keep."""

    def tidy(self) -> None:
        with self._lock:
            self._running.pop(self, None)
            while self._entered and not self._running:
                self._entered.popitem()[0].leave()
