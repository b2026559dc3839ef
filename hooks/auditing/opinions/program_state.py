"""What a function can reach and might change, so that running it again leaves no mark on the program.

That is its globals and its closure, and from there containers, arrays, tensors, random generators, and the
functions, classes and objects of the user's code or of the function's own package.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from opscope.hooks.frameworks.opinions import Opinions
from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.frameworks.replayer import NOT_REPEATABLE, NoReference
from opscope.hooks.libraries import is_library

Restore = Callable[[], object]

_MOST_OBJECTS = 200_000
_MOST_BYTES = 1 << 30
_IMMUTABLE = (type(None), bool, int, float, complex, str, bytes)
_UNBOUND = object()


class ProgramState:
    def __init__(self, roots: Iterable[Any], framework: str) -> None:
        """Raises `NoReference` if there is too much to keep. The first root is the function."""
        pending = list(roots)
        self._opinions = adapter(framework, Opinions)
        self._package = str(getattr(pending[0], "__module__", "")).partition(".")[0] if pending else ""
        self._restores: list[Restore] = []
        self._bytes = 0
        seen: dict[int, Any] = {}
        while pending:
            value = pending.pop()
            if not isinstance(value, _IMMUTABLE) and id(value) not in seen:
                seen[id(value)] = value
                pending.extend(self._keep(value))
            if len(seen) > _MOST_OBJECTS or self._bytes > _MOST_BYTES:
                raise NoReference(NOT_REPEATABLE, "it can reach more of the program than can be put back")

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        try:
            yield
        finally:
            for restore in self._restores:
                restore()

    def _keep(self, value: Any) -> Iterable[Any]:
        """Remembers what is in `value`, and gives the objects that it leads to."""
        if saved := self._opinions.saved(value) or _saved(value):
            self._restores.append(saved[0])
            self._bytes += saved[1]
        if isinstance(value, dict):
            return value.values()
        if isinstance(value, list | tuple | set | deque):
            return value
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, FunctionType):
            return self._keep_function(value)
        if isinstance(value, type):
            return self._keep_class(value) if self._is_followed(value.__module__) else ()
        holds_state = isinstance(value, (SimpleNamespace, *self._opinions.containers))
        if (holds_state or self._is_followed(type(value).__module__)) and hasattr(value, "__dict__"):
            return vars(value), type(value)
        return ()

    def _keep_function(self, function: FunctionType) -> Iterator[Any]:
        if not self._is_followed(function.__globals__.get("__name__", "")):
            yield getattr(function, "__wrapped__", None)
            return
        yield from (vars(function), function.__defaults__, function.__kwdefaults__)
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is empty.
                self._restores.append(functools.partial(_refill, cell, cell.cell_contents))
                yield cell.cell_contents
        names, namespaces = set(_names_in(function.__code__)), [function.__globals__]
        for namespace in namespaces:
            for name in names:
                value = namespace.get(name, _UNBOUND)
                self._restores.append(functools.partial(_rebind, namespace, name, value))
                if not isinstance(value, ModuleType):
                    yield value
                elif self._is_followed(value.__name__) and all(vars(value) is not n for n in namespaces):
                    namespaces.append(vars(value))

    def _keep_class(self, kind: type) -> Iterable[Any]:
        members = dict(vars(kind))

        def restore() -> None:
            for name in vars(kind).keys() - members.keys():
                delattr(kind, name)
            for name, member in members.items():
                if vars(kind).get(name, _UNBOUND) is not member:
                    setattr(kind, name, member)

        self._restores.append(restore)
        return *members.values(), *kind.__bases__

    def _is_followed(self, module: str) -> bool:
        package = module.partition(".")[0]
        if package in sys.stdlib_module_names or package == self._opinions.framework:
            return False
        return package == self._package or not is_library(
            getattr(sys.modules.get(module), "__file__", "") or ""
        )


def _saved(value: Any) -> tuple[Restore, int] | None:
    """How to put back the contents of a container, an array or a generator, and the bytes that takes."""
    if isinstance(value, dict | list | set | deque):
        return functools.partial(_refill_container, value, _items(value)), 0
    if isinstance(value, np.ndarray) and value.flags.writeable and not isinstance(value, np.memmap):
        return functools.partial(np.copyto, value, value.copy()), value.nbytes
    if isinstance(value, np.random.Generator):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state), 0
    if isinstance(value, np.random.RandomState):
        return functools.partial(value.set_state, value.get_state()), 0
    if type(value) is random.Random:
        return functools.partial(value.setstate, value.getstate()), 0
    return None


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _refill_container(container: Any, items: list[Any]) -> None:
    now = _items(container)
    if len(now) == len(items) and all(map(operator.is_, now, items)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, item in zip(items, items[len(items) // 2 :], strict=False):
            container[key] = item
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _refill(cell: CellType, value: Any) -> None:
    cell.cell_contents = value


def _rebind(namespace: dict[str, Any], name: str, value: Any) -> None:
    if value is _UNBOUND:
        namespace.pop(name, None)
    else:
        namespace[name] = value


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
