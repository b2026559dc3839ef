"""Acts when the user's code imports a module, without importing it ourselves."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Surround = Callable[[], AbstractContextManager[None]]


def when_imported(name: str, callback: Callable[[], object]) -> Callable[[], None]:
    """Calls `callback` once, as soon as module `name` has been imported: now, if it has been already.

    Returns a function that cancels the wait.
    """

    @contextlib.contextmanager
    def afterwards() -> Iterator[None]:
        yield
        callback()

    return around_import(name, afterwards)


def around_import(name: str, surround: Surround) -> Callable[[], None]:
    """As `when_imported`, with the import made inside the context manager `surround()`."""
    watch = _Watch(name, surround)
    if sys.modules.get(name) is not None:
        with surround():
            pass
    else:
        # A new list, because another thread may be walking the old one.
        sys.meta_path = [watch, *sys.meta_path]
    return watch.cancel


class _Watch:
    """A finder that lets the others find the module, and wraps the loader that they give."""

    def __init__(self, name: str, surround: Surround) -> None:
        self._name = name
        self._surround = surround
        self._searching = threading.local()

    def cancel(self) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or getattr(self._searching, "now", False):
            return None
        self._searching.now = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.now = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec

    def run(self, execute: Callable[[], None]) -> None:
        if self not in sys.meta_path:  # Cancelled since the module was found.
            execute()
            return
        with self._surround():
            execute()
            self.cancel()


class _Loader:
    def __init__(self, loader: Any, watch: _Watch) -> None:
        self._loader = loader
        self._watch = watch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._watch.run(lambda: self._loader.exec_module(module))
