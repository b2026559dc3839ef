"""Gathers what a request needs around it on the worker: folders, and the user's own code."""

from __future__ import annotations

import linecache
import os
import sys
from typing import Literal, NamedTuple

from opscope.client.shipping.sources import Sources, module_of_file
from opscope.hooks.libraries import is_library
from opscope.worker.user_code import wire

_MOST_CONTEXTS = 256


class Need(NamedTuple):
    """Code that a pickle relies on."""

    kind: Literal["module", "file", "script", "main", "name", "import", "listing"]
    """A module that is imported here, a target's file, a script, a module to run as one, a target's
    dotted name, an import inside a function, or the file of a function that is sent by value."""
    name: str = ""
    path: str = ""
    """For an import, the package that it may be relative to."""


class Contexts:
    """One client's. Each is gathered once, and again when one of its files has changed."""

    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], tuple[Sources, bytes]] = {}

    def get(self, folder: str, target: bytes, needs: tuple[Need, ...]) -> bytes:
        known = self._known.get((folder, target, needs))
        if known is None or (known[0].modules and not known[0].unchanged()):
            if len(self._known) >= _MOST_CONTEXTS:
                self._known.clear()
            known = self._known[folder, target, needs] = self._gather(folder, target, needs)
        return known[1]

    def _gather(self, folder: str, target: bytes, needs: tuple[Need, ...]) -> tuple[Sources, bytes]:
        first_root, other_roots = _roots(folder, needs)
        sources = Sources(first_root, other_roots)
        listings = {}
        for kind, name, path in needs:
            if kind in ("module", "file", "script"):
                sources.add_file(name, path)
            elif kind == "main":
                sources.add_imports([f"{name}.__main__"])
            elif kind == "listing":
                listings[path] = "".join(linecache.getlines(path))
            else:
                sources.add_imports([name], package=path)
        context = wire.Context(
            wire.PYTHON, folder, first_root, other_roots, sources.modules, listings, target
        )
        return sources, context.to_bytes()


def _roots(folder: str, needs: tuple[Need, ...]) -> tuple[str | None, list[str]]:
    """Where imports are looked for before the installed packages, and where after them."""
    first: list[str] = []
    others = [os.path.abspath(entry) for entry in sys.path if os.path.isdir(entry or ".")]
    for kind, _, path in needs:
        if kind == "script":
            first.append(os.path.dirname(os.path.realpath(path)))
        elif kind == "main":
            first.append(folder)
        elif kind == "file":
            first.append(module_of_file(path)[1])
            others += os.path.dirname(path), folder
        elif kind == "name":
            others.append(folder)
    others = [root for root in dict.fromkeys(first[:-1] + others) if not is_library(root)]
    return first[-1] if first else None, others  # The target's needs come after those of the settings.
