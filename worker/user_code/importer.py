"""One client's modules on a worker. They are importable during its requests and at no other time.

They stay loaded from one of its requests to the next, as in its own process, until it edits one or leaves.
"""

from __future__ import annotations

import contextlib
import contextvars
import importlib.util
import linecache
import os
import sys
from collections.abc import Sequence
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from opscope.hooks.libraries import SHIPPED, is_library
from opscope.worker.user_code.wire import Context, Source

_MOST_CONTEXTS = 256

current_modules: contextvars.ContextVar[UserModules] = contextvars.ContextVar("current_modules")

# The text that a module is taken to have if this process imported it by itself, as an init file may.
_resident: dict[str, bytes] = {}


class UserModules:
    """A finder and loader of the sources that one client has sent."""

    def __init__(self, mirror: Path) -> None:
        self.mirror = mirror
        """Where copies of the sources go if this host does not have the client's files."""
        self.targets: dict[bytes, Any] = {}
        """Those that came in contexts, by their pickles."""
        self.effects: dict[str, Any] = {}
        """What importing a module did to the process's settings, to be done again when it is reused."""
        self.imported: list[str] = []
        """The modules that this request has run."""
        self.shown: set[str] = set()
        """The modules that this request can import."""
        self._digests: set[bytes] = set()
        self._sources: dict[str, Source] = {}
        self._files: dict[str, str] = {}
        self._lines: dict[str, Any] = {}
        self._loaded: dict[str, ModuleType] = {}
        self._hidden: dict[str, ModuleType] = {}
        self._lasting: set[str] = set()
        self._mirrored = False

    def enter(self, digest: bytes, context: Context, lasting: bool) -> None:
        """Makes a context's modules importable. A stored value's are `lasting`: later requests get them."""
        if digest not in self._digests:
            if len(self._digests) >= _MOST_CONTEXTS:
                self._digests, self.targets = set(), {}
            self._learn(context)
            self._digests.add(digest)
        if lasting:
            self._lasting.update(context.modules)
        linecache.cache.update(self._lines)
        if context.modules or self._lasting:
            self._show({*context.modules, *self._lasting} - self.shown)

    def leave(self) -> None:
        self._withdraw()
        self.imported.clear()
        for path in self._lines:
            linecache.cache.pop(path, None)

    def unload(self) -> bool:
        """Makes the next import of each module run it again. Says whether any was loaded."""
        shown = self._withdraw()
        were_loaded = bool(self._loaded)
        self._loaded, self.targets, self.effects = {}, {}, {}
        self._show(shown)
        return were_loaded

    def roots(self, context: Context) -> tuple[list[str], list[str]]:
        """The folders that go before, and after, the installed packages in `sys.path`."""
        first = [context.first_root] if context.first_root else []
        copies = [f"{self.mirror}{root}" for root in (*first, *context.other_roots)] if self._mirrored else []
        return first, [*copies, *context.other_roots]

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.shown:
            # A file beside the target, such as `statistics.py`, hides Python's own only if it is imported.
            standard = name in sys.stdlib_module_names
            return PathFinder.find_spec(name, list(filter(is_library, sys.path))) if standard else None
        file = self._files[name]
        inside = [os.path.dirname(file)] if os.path.basename(file) == "__init__.py" else None
        return importlib.util.spec_from_file_location(
            name,
            file,
            loader=self,  # type: ignore[arg-type]
            submodule_search_locations=inside,
        )

    def create_module(self, spec: ModuleSpec) -> None:
        """The default will do."""

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        self.execute(module.__spec__.name, module)

    def execute(self, name: str, module: ModuleType) -> None:
        """Runs the source called `name` in `module`. Its frames carry the path that it has on the client."""
        vars(module).update({SHIPPED: True, "__file__": self._files[name]})
        exec(self.get_code(name), vars(module))

    def get_code(self, name: str) -> CodeType:
        """The code of a module that is about to run. `runpy` asks a loader for it."""
        source = self._sources[name]
        self.imported.append(name)
        return compile(source.text, source.path, "exec", dont_inherit=True)

    def _learn(self, context: Context) -> None:
        if any(self._sources.get(name, source) != source for name, source in context.modules.items()):
            self.unload()  # All of them, because the others may hold the edited one's code.
            self._digests.clear()
        at_home = all(os.path.exists(source.path) for source in context.modules.values() if source.text)
        for name, source in context.modules.items():
            self._sources[name] = source
            self._files[name] = source.path if at_home else self._write_copy(source)
            with contextlib.suppress(SyntaxError, UnicodeError):  # Importing it will say so.
                self._remember(source.path, importlib.util.decode_source(source.text))
        for path, text in context.listings.items():
            self._remember(path, text)

    def _show(self, names: set[str]) -> None:
        if names and not self.shown:
            sys.meta_path = [self, *sys.meta_path]  # A new list: another thread may be walking the old one.
        self.shown |= names
        for name in names:
            other = sys.modules.get(name)
            if other is not None and not _is_resident(other, self._sources[name]):
                self._hidden[name] = sys.modules.pop(name)
            if name in self._loaded:
                sys.modules[name] = self._loaded[name]

    def _withdraw(self) -> set[str]:
        shown, self.shown = self.shown, set()
        if shown:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            for name in shown:
                if SHIPPED in getattr(sys.modules.get(name), "__dict__", ()):
                    self._loaded[name] = sys.modules.pop(name)
            sys.modules.update(self._hidden)
            self._hidden.clear()
        return shown

    def _remember(self, path: str, text: str) -> None:
        # With no modification time, linecache never compares the entry with a file.
        self._lines[path] = (len(text), None, [f"{line}\n" for line in text.split("\n")], path)

    def _write_copy(self, source: Source) -> str:
        """Libraries read a module's file, and child processes import it, so it has to exist somewhere."""
        copy = Path(f"{self.mirror}{source.path}")
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(source.text)
        self._mirrored = True
        return str(copy)


def forget_imports(names: Sequence[str], folders: Sequence[str]) -> bool:
    """Drops those of the named modules, if any, that were found in a user's folders and not sent."""
    roots = tuple(os.path.join(os.path.abspath(folder), "") for folder in folders)
    own = {}
    for name in names:
        found = getattr(sys.modules.get(name), "__dict__", {})
        file = found.get("__file__") or next(iter(getattr(found.get("__path__"), "_path", ())), None)
        if isinstance(file, str) and os.path.abspath(file).startswith(roots) and not is_library(file):
            own[name] = file
    # Compiled code cannot be unloaded, and its package would not survive a second import.
    compiled = {name.partition(".")[0] for name in own if own[name].endswith(tuple(EXTENSION_SUFFIXES))}
    dropped = [sys.modules.pop(name) for name in own if name.partition(".")[0] not in compiled]
    return bool(dropped)


def _is_resident(module: ModuleType, source: Source) -> bool:
    file = getattr(module, "__file__", None)
    if file is None:
        return not source.text
    return file == source.path and _resident.setdefault(file, source.text) == source.text
