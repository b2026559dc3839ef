"""Turns a request into bytes, with the user's code that it needs. The worker's `wire` module has the form."""

from __future__ import annotations

import errno
import functools
import importlib
import io
import os
import pickle
import sys
from collections.abc import Hashable
from dataclasses import dataclass
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from opscope.broker import protocol
from opscope.client.request import Request, Script
from opscope.client.shipping.contexts import Contexts, Need
from opscope.client.shipping.sources import imports_in_code, module_of_file
from opscope.hooks.frameworks.registry import FRAMEWORKS, in_use
from opscope.hooks.frameworks.tensors import Tensors, tensors_of, tensors_owning
from opscope.hooks.libraries import is_library, is_own
from opscope.hooks.serialization.codec import INLINE_BYTES, encode_plain
from opscope.hooks.tensors.arrays import flatten, raw_bytes
from opscope.hooks.tensors.dtypes import name_of
from opscope.worker.user_code import wire
from opscope.worker.user_code.script import SCRIPT, Main

_MOST_FIXED = 256
_NO_FILE = "<dynamic-code>"


class SentSeparately:
    """Stands for a value that the worker gets separately, by `key`."""

    key: Hashable


@dataclass(frozen=True, slots=True)
class Named:
    """Arrives as the function called `package.module.function`, `module:function` or `file.py:function`."""

    name: str


@dataclass(slots=True)
class Packed:
    header: bytes
    buffers: list[memoryview]
    """They share the arguments' memory: send or copy them before those can change."""
    stored: list[SentSeparately]
    label: str
    """What to call the target in logs and in `status`."""


class _Fixed(NamedTuple):
    """A target whose pickle cannot change. It goes in the context, so each side handles it only once."""

    pickle: bytes
    needs: tuple[Need, ...]
    label: str


class Packer:
    """Packs one client's requests, from any thread."""

    def __init__(self) -> None:
        self._contexts = Contexts()
        self._fixed: dict[Hashable, _Fixed] = {}
        if (main := sys.modules["__main__"]).__name__ == "__mp_main__":  # In a child of multiprocessing.
            cloudpickle.register_pickle_by_value(main)

    def pack(self, request: Request) -> Packed:
        target, args, kwargs, folder = request.target, request.args, request.kwargs, os.getcwd()
        if (key := _fixed_key(target, folder)) is None:
            _check(request)
            fixed = _Fixed(b"", (), request.kind if target is None else _label(target))
        else:
            fixed, target = self._fixed.get(key) or self._fix(key, target), None
            values = (*args, *kwargs.values(), *kwargs, len(kwargs)) if kwargs else (*args, 0)
            if request.kind == "run" and (encoded := encode_plain(values)):  # Far cheaper than a pickler.
                header, buffers = encoded
                context = self._contexts.get(folder, fixed.pickle, fixed.needs)
                return Packed(context + wire.ENCODED + header, buffers, [], fixed.label)
        call = target, tuple(args), dict(kwargs)
        return self._pickle(fixed, folder, (request.kind, dict(request.settings)), call)

    def pack_value(self, value: object) -> Packed:
        return self._pickle(_Fixed(b"", (), type(value).__name__), os.getcwd(), value)

    def _fix(self, key: Hashable, target: Any) -> _Fixed:
        if len(self._fixed) >= _MOST_FIXED:
            self._fixed.clear()
        label = _label(target)
        pickler = _RequestPickler(label, Named(target) if isinstance(target, str) else target)
        fixed = self._fixed[key] = _Fixed(pickler.stream.getvalue(), tuple(pickler.needs), label)
        return fixed

    def _pickle(self, fixed: _Fixed, folder: str, *values: object) -> Packed:
        pickler = _RequestPickler(fixed.label, *values)
        context = self._contexts.get(folder, fixed.pickle, (*pickler.needs, *fixed.needs))
        buffers = [buffer.raw() for buffer in pickler.buffers]
        return Packed(context + pickler.stream.getvalue(), buffers, pickler.stored, fixed.label)


def _fixed_key(target: Any, folder: str) -> Hashable | None:
    """All that the pickle of a name, an importable function or a self-contained one depends on."""
    if type(target) is FunctionType:
        has_state = target.__closure__ or target.__defaults__ or target.__kwdefaults__ or target.__dict__
        if not has_state and not _custom_ops_of(target.__code__):
            code, scope = target.__code__, target.__globals__
            key: tuple[Hashable, ...] = code, code.co_filename, target.__module__, target.__qualname__
            for name in _names_in(code):
                if name in scope:
                    if not isinstance(scope[name], ModuleType):
                        break
                    key += (scope[name],)
            else:
                return key
    elif isinstance(target, str):
        return target, folder
    elif not isinstance(target, BuiltinFunctionType | np.ufunc):
        return None
    module = _module_name(target)
    found = getattr(sys.modules.get(module), "__dict__", {}).get(target.__name__)
    by_name = found is target and module != "__main__" and not cloudpickle.list_registry_pickle_by_value()
    return target if by_name else None


def _check(request: Request) -> None:
    target: object = request.target
    if isinstance(target, Script):
        if request.args or request.kwargs:
            raise TypeError("a script takes no Python arguments; give it words: Script(path, argv)")
    elif target is not None and not callable(target) and not isinstance(target, SentSeparately):
        raise TypeError(f"cannot run a {type(target).__name__}; give a callable, its name or a Script")


class _RequestPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Takes tensors apart as the codec does, and notes whose code the pickle refers to."""

    def __init__(self, label: str, *values: object) -> None:
        self.stream = io.BytesIO()
        self.buffers: list[pickle.PickleBuffer] = []
        self.stored: list[SentSeparately] = []
        self.needs: dict[Need, None] = {}
        super().__init__(self.stream, 5, self.buffers.append)
        try:
            for value in values:
                self.dump(value)
        except (TypeError, AttributeError, RuntimeError, pickle.PicklingError) as error:
            too_deep = isinstance(error.__cause__ or error, RecursionError)
            reason = "its nesting is past Python's recursion limit" if too_deep else str(error).rstrip(".")
            raise TypeError(
                f"cannot send {label} to a worker: {reason}. Make that value inside the function instead"
            ) from None

    def reducer_override(self, value: Any) -> Any:
        if value is wire.tensor or value is wire.named:
            return NotImplemented
        if tensors := tensors_of(value):
            if tensors.is_plain(value):
                array = tensors.to_numpy(value)
                strides, elements = flatten(array)
                small = elements.nbytes <= INLINE_BYTES
                data = elements.tobytes() if small else pickle.PickleBuffer(raw_bytes(elements))
                return wire.tensor, (tensors.framework, name_of(array.dtype), array.shape, strides, data)
        elif type(value) is Named:
            return wire.named, (self._need_name(value.name),)
        elif type(value) is Script:
            need = Need("main", value.path) if value.module else Need("script", SCRIPT, _existing(value.path))
            self.needs[need] = None
            return Main, ([os.fspath(value.path), *map(str, value.argv)], value.module)
        elif type(value) is CodeType:  # cloudpickle drops the file's name, which records and findings need.
            build, parts = self.dispatch_table[CodeType](value)
            return build, tuple(value.co_filename if part == _NO_FILE else part for part in parts)
        elif isinstance(value, SentSeparately):
            self.stored.append(value)
            return wire.stored, (value.key,)
        elif isinstance(value, ModuleType) and _is_disguised(value):
            self._need_module(value.__name__)
            return importlib.import_module, (value.__name__,)
        if (owner := tensors_owning(value)) and (reduced := owner.reduce(value)):
            return reduced
        reduced = super().reducer_override(value)
        if reduced is NotImplemented:
            self._need_module(value.__name__ if isinstance(value, ModuleType) else _module_name(value))
        elif type(value) is FunctionType:
            self.needs.update(_needs_of_code(value.__code__, value.__globals__.get("__package__") or ""))
            if ops := _custom_ops_of(value.__code__):
                build, parts, state, *items, set_state = reduced
                return build, parts, (ops, set_state, state), *items, wire.set_state_after
        return reduced

    def _need_name(self, name: str) -> str:
        file, colon, function = name.rpartition(":")
        if colon and file.endswith(".py"):
            path = _existing(file)
            module = module_of_file(path)[0]
            self.needs[Need("file", module, path)] = None
            return f"{module}:{function}"
        if name.endswith(".py") or not name.replace(":", ".", 1).replace(".", "_").isidentifier():
            raise ValueError(
                f"{name!r} does not name a function; write package.module.function, module:function or "
                "file.py:function, or use Script(path) to run a whole file"
            )
        self.needs[Need("name", file or name)] = None
        return name

    def _need_module(self, name: str) -> None:
        path = getattr(sys.modules.get(name), "__file__", None)
        if path and name != "__main__" and is_own(path) and name.partition(".")[0] not in FRAMEWORKS:
            self.needs[Need("module", name, os.path.abspath(path))] = None


def _is_disguised(module: ModuleType) -> bool:
    """cloudpickle refuses a module of a class of its own, such as `torch.backends.cudnn`."""
    return type(module) is not ModuleType and sys.modules.get(module.__name__) is module


def _module_name(value: object) -> str:
    return str(getattr(value, "__module__", ""))


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> frozenset[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(code.co_names).union(*inner)


def _custom_ops_of(code: CodeType) -> list[Any]:
    if "ops" not in (names := _names_in(code)):
        return []
    return [op for tensors in in_use(Tensors).values() for op in tensors.custom_ops(names)]


def _needs_of_code(code: CodeType, package: str) -> dict[Need, None]:
    needs = dict.fromkeys(Need("import", name, package) for name in imports_in_code(code))
    if not is_library(code.co_filename):
        needs[Need("listing", path=code.co_filename)] = None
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
    return protocol.text(str(name))[-200:]
