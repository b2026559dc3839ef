"""Sets a worker's process up as a request's context asks: its modules, import path and working directory.

A stage that a request has left as it found it stays up, since the next request often has the same context.
"""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

from opscope.worker.isolation import Isolation, State
from opscope.worker.libraries import is_library
from opscope.worker.shipped import PREFIX, Context
from opscope.worker.user_modules import UserModules, current_modules, forget_imports

_MOST_CLIENTS = 8
_MOST_CONTEXTS = 256


class Stage:
    """Without `isolation` the process is someone else's, and only modules are made importable."""

    modules: UserModules
    """Those of the client whose request it was last set for."""

    def __init__(self, scratch: Path, isolation: Isolation | None) -> None:
        self._scratch = scratch
        self._isolation = isolation
        if isolation:
            isolation.baseline = isolation.state()
        self._own_folder = os.getcwd()
        self._contexts: dict[bytes, Context] = {}
        self._clients: dict[str, UserModules] = {}
        self._context: Context | None = None
        self._state: State = {}
        self._module_count = 0
        self._resident = set(sys.modules)

    def set(self, header: bytes) -> tuple[Context, int]:
        """Gives the header's context, and where it ends."""
        digest, context, end = self._read(header)
        if context is not self._context:
            self._clear()
            self._build(digest, context)
        if self._isolation:
            try:
                os.chdir(context.folder)
            except OSError:
                _change_folder(f"{self.modules.mirror}{context.folder}", self._own_folder, self._scratch)
        return context, end

    def add(self, header: bytes) -> tuple[Context, int]:
        """As `set`, for a stored value that the request needs."""
        digest, context, end = self._read(header)
        self.modules.enter(digest, context, lasting=True)
        return context, end

    def note_imports(self) -> None:
        """What the modules that have just been imported did to the settings belongs to them."""
        if self._isolation:
            self.modules.effects |= dict.fromkeys(self.modules.imported, self._isolation.changes())

    def tidy(self) -> None:
        if self._context and (
            not self._isolation
            or self.modules.imported
            or len(sys.modules) != self._module_count
            or self._isolation.current() != self._state
        ):
            self._clear()

    def _read(self, header: bytes) -> tuple[bytes, Context, int]:
        digest, length = PREFIX.unpack_from(header)
        end = PREFIX.size + length
        context = self._contexts.get(digest)
        if context is None:
            if len(self._contexts) >= _MOST_CONTEXTS:
                self._contexts.clear()
            context = self._contexts[digest] = Context.from_bytes(header[PREFIX.size : end])
        return digest, context, end

    def _build(self, digest: bytes, context: Context) -> None:
        self._context = context
        self.modules = modules = self._modules_of(context.client)
        current_modules.set(modules)
        modules.enter(digest, context, lasting=False)
        if self._isolation:
            if reused := [state for name, state in modules.effects.items() if name in modules.shown]:
                self._isolation.restore(reused[-1])  # The latest includes the earlier ones.
            first, others = modules.roots(context)
            sys.path[:] = dict.fromkeys((*first, *sys.path, *others))
            self._state, self._module_count = self._isolation.state(), len(sys.modules)

    def _clear(self) -> None:
        context, self._context = self._context, None
        if context is None:
            return
        self.modules.leave()
        if not self._isolation:
            return
        baseline = self._isolation.baseline
        if len(sys.modules) != len(self._resident):
            added = [entry for entry in sys.path if entry not in baseline["path"]]
            if forget_imports(list(sys.modules.keys() - self._resident), [*added, context.folder]):
                self.modules.unload()  # They may hold code from those, and nothing would tell of an edit.
            self._resident = set(sys.modules)
            baseline["path"] += filter(is_library, added)  # A library's vendored packages.
        self._isolation.restore(baseline)

    def _modules_of(self, client: str) -> UserModules:
        modules = self._clients.pop(client, None)
        if modules is None:
            if len(self._clients) >= _MOST_CLIENTS:
                shutil.rmtree(self._clients.pop(next(iter(self._clients))).mirror, ignore_errors=True)
            modules = UserModules(self._scratch / f"sources-{os.urandom(4).hex()}")
        self._clients[client] = modules
        return modules


def _change_folder(*choices: str | Path) -> None:
    """To the first that can be entered."""
    for folder in choices:
        try:
            os.chdir(folder)
        except OSError:
            continue
        return
