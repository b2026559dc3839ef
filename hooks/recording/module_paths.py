"""Knows which module is running, by its path in its model. It keeps no module alive."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

Submodules = Callable[[Any], Iterable[tuple[str, Any]]]
"""Gives each module inside a module, with its dotted path."""


class Place(NamedTuple):
    path: str
    type_name: str


class _Known(NamedTuple):
    module: weakref.ref[Any]
    root: weakref.ref[Any]
    paths: list[str]


class ModulePaths:
    def __init__(self) -> None:
        self.running = [Place("", "")]
        """The outermost first, after a stand-in for no module at all."""
        self.caller_types: dict[str, str] = {}
        """The class of each module that has called another, by path. It may have no record to name it."""
        self._known: dict[int, _Known] = {}

    def place_of(self, submodules: Submodules, module: Any) -> Place:
        """Where `module` is, given that it is called now."""
        known = self._known.get(id(module))
        parent, parent_type = self.running[-1]
        if parent:
            self.caller_types.setdefault(parent, parent_type)
        root = known and known.root()
        if root is None:
            # `model.generate()` and `model.forward()` reach a model's parts without calling the model.
            self._learn(submodules, module, reversed(_callers()))
        elif root is module and len(self.running) == 1:  # Its parts may have moved since its last call.
            self._learn(submodules, module, ())
        known = self._known[id(module)]
        path = known.paths[0]
        if len(known.paths) > 1:
            path = next((each for each in known.paths if each.startswith(f"{parent}.")), path)
        # A module that no model holds, such as a loss made on the spot, counts as part of its caller.
        return tuple.__new__(Place, (path or parent, type(module).__name__))

    def root_of(self, module: Any) -> Any:
        """The model that `module` is a part of, once `place_of` has met it."""
        return self._known[id(module)].root()

    def known(self) -> Iterator[tuple[Place, Any]]:
        """The living modules of every model that has run."""
        for known in list(self._known.values()):
            if (module := known.module()) is not None:
                yield Place(known.paths[0], type(module).__name__), module

    def pinned(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, made to count as part of the module that runs now, whenever it is called."""
        place = self.running[-1]

        def in_place(*args: Any) -> Any:
            self.running.append(place)
            try:
                return function(*args)
            finally:
                self.running.pop()

        return in_place

    def _learn(self, submodules: Submodules, module: Any, owners: Iterable[Any]) -> None:
        for root in (*owners, module):
            inside = [("", root), *submodules(root)]
            if any(each is module for _, each in inside):
                break
        found: dict[int, _Known] = {}
        known, root_reference = self._known, weakref.ref(root)
        for path, each in inside:
            key = id(each)
            if key not in found:
                reference = weakref.ref(each, lambda _, key=key: known.pop(key, None))  # type: ignore[misc]
                found[key] = _Known(reference, root_reference, [])
            if path or not found[key].paths:
                found[key].paths.append(path)
        known.update(found)


def _callers() -> list[Any]:
    """The objects whose methods are running, the innermost first."""
    found: dict[int, Any] = {}
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_argcount and frame.f_code.co_varnames[0] == "self":
            caller = frame.f_locals.get("self")
            found[id(caller)] = caller
        frame = frame.f_back
    return list(found.values())
