"""Undoes what a call does to its inputs, so that every repeat does the same work."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from opscope.hooks.frameworks.registry import in_use
from opscope.hooks.frameworks.tensors import tensors_of
from opscope.hooks.frameworks.timer import Saved, Timer
from opscope.hooks.libraries import is_library
from opscope.worker.call import Call

_ATOMS = (type(None), bool, int, float, str, bytes, type)


class Inputs:
    """A call's inputs as they were before it first ran.

    They are the tensors that the function or its arguments hold, and the lists, dicts and sets that were
    passed. Those inside other objects are left alone: they are caches and optimizer state, and emptying
    them would make every repeat a first call.
    """

    def __init__(self, call: Call) -> None:
        arguments = [*call.args, *call.kwargs.values()]
        timers = in_use(Timer)
        self._saved: list[Saved] = [
            _SavedCollection(value)
            for value in _reach(arguments, _items)
            if isinstance(value, list | dict | set | bytearray)
        ]
        for value in _reach([*arguments, call.function], _parts):
            if (tensors := tensors_of(value)) and tensors.framework in timers:
                self._saved += timers[tensors.framework].save(value)

    def keep_changed(self) -> bool:
        """After the first call: forgets what it left alone, and says whether it changed anything."""
        self._saved = [saved for saved in self._saved if saved.changed()]
        return bool(self._saved)

    def restore(self) -> None:
        for saved in self._saved:
            saved.restore()


class _SavedCollection:
    def __init__(self, collection: Any) -> None:
        self._collection = collection
        self._copy = collection.copy()

    def changed(self) -> bool:
        now, before = list(_items(self._collection)), list(_items(self._copy))
        return len(now) != len(before) or any(map(operator.is_not, now, before))

    def restore(self) -> None:
        if isinstance(self._collection, dict | set):
            self._collection.clear()
            self._collection.update(self._copy)
        else:
            self._collection[:] = self._copy


def _reach(roots: list[Any], inside: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    seen: set[int] = set()
    waiting = list(roots)
    while waiting:
        value = waiting.pop()
        if id(value) not in seen and not isinstance(value, _ATOMS):
            seen.add(id(value))
            yield value
            waiting.extend(inside(value))


def _items(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return [*value, *value.values()]
    return value if isinstance(value, list | tuple | set | bytearray) else ()


def _parts(value: Any) -> Iterable[Any]:
    if inspect.ismodule(value) or tensors_of(value):
        return ()
    if inspect.ismethod(value) or inspect.isbuiltin(value):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    return [*_items(value), *getattr(value, "__dict__", {}).values(), *_captured(value)]


def _captured(function: Any) -> list[Any]:
    """The variables that a function of the user's uses and was not passed."""
    if not inspect.isfunction(function) or is_library(function.__code__.co_filename):
        return []
    found = [function.__defaults__, *map(function.__globals__.get, function.__code__.co_names)]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It has no value yet.
            found.append(cell.cell_contents)
    return found
