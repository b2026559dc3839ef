"""Finds what jobs have changed in the globals and the classes of libraries.

Libraries change their own globals too: they fill caches, and wrap their own functions when more of them is
imported. Undoing that would break them, so only three kinds of change count as a job's:
- a patch, which binds a name to a user's code or to another function;
- a framework's setting, which is a plain value that is a public global or that `set_x` assigns;
- an entry in one of a framework's registries of hooks.
"""

from __future__ import annotations

import copy
import dis
import enum
import functools
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from opscope.hooks.frameworks.registry import FRAMEWORKS
from opscope.hooks.libraries import SHIPPED, is_library, is_opscope

_MISSING: Any = object()
_SETTER = re.compile(r"(set|enable|disable|use|allow|register)_")
_REGISTRY = re.compile("hook|callback")
_PLAIN = (type(None), bool, int, float, str, enum.Enum)


class Change(NamedTuple):
    write: Callable[[Any], object]
    old: Any
    new: Any


class Namespaces:
    def __init__(self) -> None:
        self._modules: set[str] = set()
        self._known: dict[int, tuple[Any, Mapping[str, Any], dict[str, Any]]] = {}
        """By a module's or a class's id: that owner, its namespace, and a copy as its library left it."""
        self._registries: list[tuple[Any, Any]] = []

    def add_new_modules(self, private_too: bool = False) -> list[str]:
        """Takes them as they are. Gives the names in them that a user's code has been bound to already.

        Each name costs time at every change of client. So a private module is watched only if it is a
        framework's, and `private_too`: that leaves out compilers, which are large and are imported later.
        """
        patched = []
        for name in sys.modules.keys() - self._modules:
            if not _is_a_librarys(name, module := sys.modules.get(name)):
                continue
            self._modules.add(name)
            if _is_frameworks(name):
                self._registries += [
                    (value, copy.copy(value))
                    for key, value in list(vars(module).items())
                    if issubclass(type(value), dict | list | set) and _REGISTRY.search(key)
                ]
            if "._" not in f".{name}" or (private_too and _is_frameworks(name)):
                for owner in (module, *_classes_of(name, module)):
                    names = dict(vars(owner))
                    self._known[id(owner)] = owner, vars(owner), names
                    patched += [f"{name}.{key}" for key, value in names.items() if _is_users(value)]
        return patched

    def changes(self) -> list[Change]:
        found = [
            Change(functools.partial(_refill, registry), old, copy.copy(registry))
            for registry, old in self._registries
            if not _equal(registry, old)
        ]
        for owner, live, known in self._known.values():
            if not _equal(live, known):
                found += _changes_of(owner, dict(live), known)
        return found


def _changes_of(owner: Any, live: dict[str, Any], known: dict[str, Any]) -> Iterator[Change]:
    """Takes the library's own changes into `known`."""
    for name in live.keys() | known.keys():
        old, new = known.get(name, _MISSING), live.get(name, _MISSING)
        if old is new:
            continue
        if _is_patch(owner, name, old, new) or _is_setting(owner, name, old, new):
            yield Change(functools.partial(_bind, owner, name), old, new)
        elif new is _MISSING:
            del known[name]
        else:
            known[name] = new


def _is_patch(owner: Any, name: str, old: Any, new: Any) -> bool:
    if _is_users(new):
        return True
    if old is _MISSING and isinstance(owner, type):
        old = next((vars(base)[name] for base in owner.__mro__[1:] if name in vars(base)), _MISSING)
    if not callable(old) or _is_private(name):
        return False
    if type(function := _function_of(new)) is not FunctionType:
        return type(new) is functools.partial or getattr(new, "__name__", None) != name
    # A library replaces its function with a wrapper, a private function or another of the same name.
    if function.__closure__ or _is_private(function.__name__) or is_opscope(function.__code__.co_filename):
        return False
    return type(new) is functools.partial or function.__name__ != name


def _is_setting(owner: Any, name: str, old: Any, new: Any) -> bool:
    is_class = isinstance(owner, type)
    module = owner.__module__ if is_class else vars(owner).get("__name__", "")
    if not _is_frameworks(module) or not isinstance(new, _PLAIN):
        return False
    if (
        old is _MISSING
    ):  # A proxy for a module, as those of `torch.backends` are, gains a name when it is set.
        return not is_class and type(owner) is not ModuleType and not _is_private(name)
    if not isinstance(old, _PLAIN):
        return False
    if not is_class and "._" not in f"{module}.{name}" and type(new) is not int:  # That may be a counter.
        return True
    setters = (_function_of(value) for key, value in list(vars(owner).items()) if _SETTER.match(key))
    return any(
        instruction.opname in ("STORE_GLOBAL", "STORE_ATTR") and instruction.argval == name
        for setter in setters
        if type(setter) is FunctionType
        for instruction in dis.get_instructions(setter)
    )


def _is_users(value: Any) -> bool:
    function = _function_of(value)
    if type(function) is not FunctionType:
        return False
    scope = function.__globals__
    if SHIPPED in scope or scope.get("__name__") in ("__main__", "__mp_main__"):
        return True
    file = function.__code__.co_filename  # Of a function that was sent by value, with globals of its own.
    return file.endswith(".py") and not is_library(file) and scope.get("__name__") not in sys.modules


def _function_of(value: Any) -> Any:
    kind = type(value)
    if kind is staticmethod or kind is classmethod:
        return value.__func__
    if kind is functools.partial:
        return value.func
    return value.fget if kind is property else value


def _is_a_librarys(name: str, module: Any) -> bool:
    if not issubclass(type(module), ModuleType) or name.partition(".")[0] in ("opscope", "__main__"):
        return False
    return SHIPPED not in vars(module) and is_library(vars(module).get("__file__") or "<frozen>")


def _is_frameworks(module: str) -> bool:
    return module.partition(".")[0] in FRAMEWORKS


def _classes_of(name: str, module: Any) -> list[type]:
    """A framework's public classes, and another package's layers and models, which are callable."""
    if "._" in name or name.partition(".")[0] in sys.stdlib_module_names:
        return []
    return [
        value
        for value in list(vars(module).values())
        if issubclass(type(value), type)
        and vars(value).get("__module__") == name
        and (_is_frameworks(name) or any("__call__" in vars(base) for base in value.__mro__))
    ]


def _is_private(name: str) -> bool:
    return name.startswith("_") and not name.endswith("__")


def _equal(live: Any, known: Any) -> bool:
    """Quick, since Python compares no values that are the same object."""
    try:
        return bool(live == known)
    except Exception:  # One of them is an array, say.
        return False


def _bind(owner: Any, name: str, value: Any) -> None:
    if not isinstance(owner, type):
        if value is _MISSING:
            vars(owner).pop(name, None)
        else:
            vars(owner)[name] = value
    elif value is not _MISSING:
        setattr(owner, name, value)
    elif name in vars(owner):
        delattr(owner, name)


def _refill(registry: Any, entries: Any) -> None:
    if isinstance(registry, list):
        registry[:] = entries
    else:
        registry.clear()
        registry.update(entries)
