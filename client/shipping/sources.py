"""Finds the user's own modules that a target needs, without importing any of them."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import importlib.util
import os
import sys
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType

from opscope.hooks.frameworks.registry import FRAMEWORKS
from opscope.hooks.libraries import is_library, is_own
from opscope.worker.user_code.wire import Source

_CLOCK_TICK = 1.0  # Of the coarsest file systems. A file this young could change and keep its time stamp.


class Sources:
    """A growing set of modules, closed under their import statements.

    A name is looked up as Python would: in `first_root`, then wherever this process would find it, and
    last in `other_roots`.
    """

    def __init__(self, first_root: str | None, other_roots: Sequence[str]) -> None:
        self.modules: dict[str, Source] = {}
        self._first_root = first_root
        self._other_roots = other_roots
        self._specs: dict[str, ModuleSpec | None] = {}
        self._stamps: dict[str, tuple[int, ...] | None] = {}
        self._young = False

    def add_file(self, name: str, path: str) -> None:
        """Adds the file at `path` as module `name`, with its packages and all that they import."""
        pending = [(name, path)]
        while pending:
            name, path = pending.pop()
            if name in self.modules:
                continue
            self.modules[name] = Source(path, self._read(path))
            is_package = os.path.basename(path) == "__init__.py"
            parent = name.rpartition(".")[0]
            if parent:
                pending.append((parent, str(Path(path).parents[is_package] / "__init__.py")))
            for imported in _imports_in_text(self.modules[name].text):
                pending += self._locate(imported, name if is_package else parent)

    def add_imports(self, names: Iterable[str], package: str = "") -> None:
        for imported in names:
            for name, path in self._locate(imported, package):
                self.add_file(name, path)

    def unchanged(self) -> bool:
        return not self._young and all(_stamp(path) == stamp for path, stamp in self._stamps.items())

    def _read(self, path: str) -> bytes:
        stamp = self._stamps[path] = _stamp(path)
        if stamp is None and os.path.basename(path) == "__init__.py":
            return b""
        self._young |= stamp is not None and abs(time.time() - stamp[0] / 1e9) < _CLOCK_TICK
        return Path(path).read_bytes()

    def _locate(self, imported: str, package: str) -> Iterator[tuple[str, str]]:
        """The name and file of the longest start of a dotted name that is a module of the user's."""
        try:
            name = importlib.util.resolve_name(imported, package)
        except ImportError:
            return
        while name and not self._spec(name):
            name = name.rpartition(".")[0]
        if name and (spec := self._spec(name)) and spec.origin and spec.origin.endswith(".py"):
            yield name, os.path.abspath(spec.origin)

    def _spec(self, name: str) -> ModuleSpec | None:
        if name not in self._specs:
            parent, _, last = name.rpartition(".")
            if not parent:
                self._specs[name] = self._top_level(name)
            elif outer := self._spec(parent):
                self._specs[name] = PathFinder.find_spec(last, list(outer.submodule_search_locations or ()))
            else:
                self._specs[name] = None
        return self._specs[name]

    def _top_level(self, name: str) -> ModuleSpec | None:
        if name in (*FRAMEWORKS, "opscope", "__main__", *sys.builtin_module_names):
            return None
        first = PathFinder.find_spec(name, [self._first_root]) if self._first_root else None
        if first and first.origin:
            return None if is_library(first.origin) else first
        usual = None
        with contextlib.suppress(ImportError, ValueError):
            usual = importlib.util.find_spec(name)
        if usual and usual.origin:
            return usual if usual.has_location and is_own(usual.origin) else None
        spec = first or usual or PathFinder.find_spec(name, list(self._other_roots))
        places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
        if any(map(is_library, places)):
            return None
        if spec is None and name not in sys.stdlib_module_names and self._first_root:
            self._stamps[os.path.join(self._first_root, f"{name}.py")] = None  # It may yet be written.
        return spec


def module_of_file(path: str) -> tuple[str, str]:
    """The name under which a file is imported, and the folder that it is imported from."""
    file = Path(path)
    parts = [] if file.name == "__init__.py" else [file.stem.replace(".", "_")]
    folder = file.parent
    while (folder / "__init__.py").exists() and folder != folder.parent:
        parts.insert(0, folder.name.replace(".", "_"))
        folder = folder.parent
    return ".".join(parts), str(folder)


@functools.lru_cache(maxsize=1024)
def imports_in_code(code: CodeType) -> tuple[str, ...]:
    """What a function imports in its body."""
    names: list[str] = []
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            names += _dotted(level.argval, step.argval, members.argval or ())
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            names += imports_in_code(inner)
    return tuple(names)


@functools.lru_cache(maxsize=4096)
def _imports_in_text(text: bytes) -> tuple[str, ...]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
    except (SyntaxError, ValueError):  # The worker reports it, if the module is really imported.
        return ()
    names: list[str] = []
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                names += (alias.name for alias in node.names)
            case ast.ImportFrom():
                names += _dotted(node.level, node.module or "", [alias.name for alias in node.names])
            case ast.Call(
                func=ast.Attribute(attr="import_module") | ast.Name(id="import_module" | "__import__"),
                args=[ast.Constant(value=str(name)), *_],
            ):
                names.append(name)
    return tuple(dict.fromkeys(names))


def _dotted(level: int, module: str, members: Sequence[str]) -> list[str]:
    start = "." * level + module
    return [start, *(f"{start}.{member}" if module else start + member for member in members)]


def _stamp(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino
