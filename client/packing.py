"""Turns a request into bytes, with the user's code that it needs. `opscope.worker.shipped` has the form."""

from __future__ import annotations

import errno
import functools
import io
import linecache
import os
import pickle
import sys
from collections.abc import Hashable
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar

import cloudpickle

from opscope.client.request import Request, Script
from opscope.client.sources import Sources, imports_in_code, is_own, module_of_file
from opscope.hooks.adapters import FRAMEWORKS
from opscope.hooks.adapters.tensors import tensors_of
from opscope.hooks.arrays import flatten, raw_bytes
from opscope.hooks.codec import INLINE_BYTES
from opscope.hooks.dtypes import name_of
from opscope.worker import shipped, user_modules
from opscope.worker.libraries import is_library
from opscope.worker.script import SCRIPT, Main

T = TypeVar("T")
_MOST_REMEMBERED = 256


class Stored:
    """Stands for a value that the worker gets separately, by `key`."""

    key: Hashable


@dataclass(frozen=True, slots=True)
class Named:
    """Arrives as the function called `package.module.function`, `module:function` or `file.py:function`."""

    name: str


class Packed(NamedTuple):
    header: bytes
    buffers: list[memoryview]
    """They share the arguments' memory: send or copy them before those can change."""
    stored: list[Stored]
    label: str
    """What to call the target in logs and in `status`."""


class _Need(NamedTuple):
    """Code that a pickle relies on. Its fields have a meaning for some kinds only."""

    kind: str
    """`module` (imported here), `name` (dotted), `file`, `script`, `import` (in a function) or `listing`."""
    name: str
    path: str = ""


class _Pickled(NamedTuple):
    """A function that has been pickled before."""

    data: bytes
    needs: dict[_Need, None]


class Packer:
    """Packs one client's requests, from any thread."""

    def __init__(self) -> None:
        self._client = os.urandom(8).hex()
        self._contexts: dict[tuple[str | _Need, ...], tuple[Sources, bytes]] = {}
        self._functions: dict[tuple[Any, ...], _Pickled] = {}

    def pack(self, request: Request) -> Packed:
        target: Any = request.target
        label = _label(target) if target is not None else request.kind
        if isinstance(target, str):
            target = Named(target)
        elif type(target) is FunctionType:
            target = self._pickled_before(target) or target
        elif isinstance(target, Script):
            if request.args or request.kwargs:
                raise TypeError("a script takes no Python arguments; give it words: Script(path, argv)")
        elif target is not None and not callable(target) and not isinstance(target, Stored):
            raise TypeError(f"cannot run a {type(target).__name__}; give a callable, its name or a Script")
        call = target, tuple(request.args), dict(request.kwargs)
        return self._pack(label, (request.kind, dict(request.settings)), call)

    def pack_value(self, value: object) -> Packed:
        return self._pack(type(value).__name__, value)

    def _pickled_before(self, function: FunctionType) -> _Pickled | None:
        """Pickling code is most of a small request's cost. It is done once if nothing in it can change."""
        if function.__closure__ or function.__defaults__ or function.__kwdefaults__ or function.__dict__:
            return None
        code, scope = function.__code__, function.__globals__
        used = [scope[name] for name in _names_in(code) if name in scope]
        if not all(isinstance(value, ModuleType) for value in used):
            return None
        key = (code, code.co_filename, function.__module__, *used)
        pickled = self._functions.get(key)
        if pickled is None:
            pickler = _Pickler(_label(function), function)
            pickled = _remember(self._functions, key, _Pickled(pickler.stream.getvalue(), pickler.needs))
        return pickled

    def _pack(self, label: str, *values: object) -> Packed:
        pickler = _Pickler(label, *values)
        header = self._context(os.getcwd(), *pickler.needs) + pickler.stream.getvalue()
        return Packed(header, [buffer.raw() for buffer in pickler.buffers], pickler.stored, label)

    def _context(self, folder: str, *needs: _Need) -> bytes:
        known = self._contexts.get((folder, *needs))
        if known is None or not known[0].unchanged():
            known = _remember(self._contexts, (folder, *needs), self._gather(folder, needs))
        return known[1]

    def _gather(self, folder: str, needs: tuple[_Need, ...]) -> tuple[Sources, bytes]:
        first_root, other_roots = _roots(folder, needs)
        sources = Sources(first_root, other_roots)
        listings = {}
        for kind, name, path in needs:
            if kind in ("module", "file", "script"):
                sources.add_file(name, path)
            elif kind == "listing":
                listings[path] = "".join(linecache.getlines(path))
            else:
                sources.add_imports([name], package=path)
        context = shipped.Context(
            self._client, shipped.PYTHON, folder, first_root, other_roots, sources.modules, listings
        )
        return sources, context.to_bytes()


def _remember(cache: dict[Any, T], key: object, value: T) -> T:
    if len(cache) >= _MOST_REMEMBERED:
        cache.clear()
    cache[key] = value
    return value


def _roots(folder: str, needs: tuple[_Need, ...]) -> tuple[str | None, list[str]]:
    """Where imports are looked for before the installed packages, and where after them."""
    first: list[str] = []
    others = [os.path.abspath(entry) for entry in sys.path if os.path.isdir(entry or ".")]
    for kind, _, path in needs:
        if kind == "script":
            first.append(os.path.dirname(os.path.realpath(path)))
        elif kind == "file":
            first.append(module_of_file(path)[1])
            others += os.path.dirname(path), folder
        elif kind == "name":
            others.append(folder)
    others = [root for root in dict.fromkeys(first[:-1] + others) if not is_library(root)]
    return first[-1] if first else None, others  # The target is pickled after the settings.


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Takes tensors apart as the codec does, and notes whose code the pickle refers to."""

    def __init__(self, label: str, *values: object) -> None:
        self.stream = io.BytesIO()
        self.buffers: list[pickle.PickleBuffer] = []
        self.stored: list[Stored] = []
        self.needs: dict[_Need, None] = {}
        super().__init__(self.stream, 5, self.buffers.append)
        try:
            for value in values:
                self.dump(value)
        except (TypeError, AttributeError, RuntimeError, pickle.PicklingError) as error:
            raise TypeError(
                f"cannot send {label} to a worker: {error}. Make that value inside the function instead"
            ) from None

    def reducer_override(self, value: Any) -> Any:
        if value is shipped.tensor or value is shipped.named or value is user_modules.function:
            return NotImplemented
        if type(value) is _Pickled:
            self.needs.update(value.needs)
            return user_modules.function, (value.data, shipped.PYTHON)
        if tensors := tensors_of(value):
            if tensors.is_plain(value):
                array = tensors.to_numpy(value)
                strides, elements = flatten(array)
                small = elements.nbytes <= INLINE_BYTES
                data = elements.tobytes() if small else pickle.PickleBuffer(raw_bytes(elements))
                return shipped.tensor, (tensors.framework, name_of(array.dtype), array.shape, strides, data)
            if reduced := tensors.reduce(value):
                return reduced
        elif type(value) is Named:
            return shipped.named, (self._need_name(value.name),)
        elif type(value) is Script:
            self.needs[_Need("script", SCRIPT, _existing(value.path))] = None
            return Main, ([os.fspath(value.path), *map(str, value.argv)],)
        elif isinstance(value, Stored):
            self.stored.append(value)
            return shipped.stored, (value.key,)
        reduced = super().reducer_override(value)
        if reduced is NotImplemented:
            self._need_module(value.__name__ if isinstance(value, ModuleType) else _module_name(value))
        elif type(value) is FunctionType:
            self.needs.update(_needs_of_code(value.__code__, value.__globals__.get("__package__") or ""))
        return reduced

    def _need_name(self, name: str) -> str:
        file, colon, function = name.rpartition(":")
        if colon and file.endswith(".py"):
            path = _existing(file)
            module = module_of_file(path)[0]
            self.needs[_Need("file", module, path)] = None
            return f"{module}:{function}"
        if name.endswith(".py") or not name.replace(":", ".", 1).replace(".", "_").isidentifier():
            raise ValueError(
                f"{name!r} does not name a function; write package.module.function, module:function or "
                "file.py:function, or use Script(path) to run a whole file"
            )
        self.needs[_Need("name", file or name)] = None
        return name

    def _need_module(self, name: str) -> None:
        path = getattr(sys.modules.get(name), "__file__", None)
        if path and name != "__main__" and is_own(path) and name.partition(".")[0] not in FRAMEWORKS:
            self.needs[_Need("module", name, os.path.abspath(path))] = None


def _module_name(value: object) -> str:
    return str(getattr(value, "__module__", ""))


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> frozenset[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(code.co_names).union(*inner)


def _needs_of_code(code: CodeType, package: str) -> dict[_Need, None]:
    needs = dict.fromkeys(_Need("import", name, package) for name in imports_in_code(code))
    if not is_library(code.co_filename):
        needs[_Need("listing", "", code.co_filename)] = None
    return needs


def _existing(path: str) -> str:
    path = os.path.abspath(os.path.expanduser(path))
    if not os.path.isfile(path):
        code = errno.EISDIR if os.path.isdir(path) else errno.ENOENT
        raise OSError(code, os.strerror(code), path)
    return path


def _label(target: Any) -> str:
    while isinstance(target, functools.partial):
        target = target.func
    name = target.path if isinstance(target, Script) else target
    if not isinstance(name, str | os.PathLike):
        name = getattr(target, "__name__", type(target).__name__)
    return str(name)[-200:]
