"""The form in which a request travels to a worker, and the functions that its pickles name.

A request's header is the digest and the length of its context, the context, and then either
- a pickle of `(kind, settings)` and a pickle of `(target, args, kwargs)`, or
- for a plain call with plain arguments, `ENCODED` and the codec's header of one list: the positional
  arguments, the values of the keyword arguments, their names, and how many of those there are.

Large tensors are buffers outside it. Only a worker ever reads one.
"""

from __future__ import annotations

import contextvars
import importlib.util
import io
import pickle
import struct
import sys
import zlib
from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import msgpack
import xxhash

from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.frameworks.tensors import Tensors
from opscope.hooks.libraries import is_library
from opscope.hooks.tensors.arrays import rebuild

PYTHON = "{}.{}".format(*sys.version_info)
PREFIX = struct.Struct("<16sI")
ENCODED = b"="
"""No pickle starts with it."""

find_stored: contextvars.ContextVar[Callable[[Any], Any]] = contextvars.ContextVar("find_stored")


class Source(NamedTuple):
    """One of the user's modules."""

    path: str
    """On the client. For a package without `__init__.py`, where that file would be."""
    text: bytes


class Context(NamedTuple):
    """What a request's pickles need around them. A worker reads each once, and then knows it by digest."""

    python: str
    folder: str
    """The client's working directory."""
    first_root: str | None
    """Where imports look before the installed packages: the folder of the target's file."""
    other_roots: Sequence[str]
    modules: dict[str, Source]
    listings: dict[str, str]
    """The text, by file name, of code that is pickled by value: for tracebacks and findings."""
    target: bytes
    """The pickle of a target that is the same in every request, and is then left out of them. Or empty."""

    def to_bytes(self) -> bytes:
        data = zlib.compress(msgpack.packb(self, unicode_errors="surrogatepass"), 1)
        return PREFIX.pack(xxhash.xxh3_128_digest(data), len(data)) + data

    @classmethod
    def from_bytes(cls, data: bytes | memoryview) -> Context:
        context = cls(*msgpack.unpackb(zlib.decompress(data), unicode_errors="surrogatepass"))
        return context._replace(modules={name: Source(*row) for name, row in context.modules.items()})


def unpickler(data: bytes, buffers: Sequence[Any], python: str) -> pickle.Unpickler:
    """For pickles that were made by that version of Python."""
    stream = io.BytesIO(data)
    if python == PYTHON:
        return pickle.Unpickler(stream, buffers=buffers)

    class WithoutBytecode(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if name == "_make_function" and module.startswith("cloudpickle"):  # Running it could crash.
                raise pickle.UnpicklingError(
                    f"Python version mismatch: the client has Python {python} and the worker {PYTHON}, so a "
                    "lambda, a closure or code from __main__ cannot be sent. Use the same version on both, "
                    "or move the code to a file that you import or name as file.py:function"
                )
            return super().find_class(module, name)

    return WithoutBytecode(stream, buffers=buffers)


def tensor(framework: str, dtype: str, shape: Sequence[int], strides: Sequence[int] | None, data: Any) -> Any:
    array = rebuild(dtype, shape, strides, data)
    return array if framework == "numpy" else adapter(framework, Tensors).from_numpy(array)


def stored(key: Hashable) -> Any:
    return find_stored.get()(key)


def set_state_after(function: Callable[..., Any], state: tuple[Any, ...]) -> None:
    """Fills in a function that was pickled with the custom ops that it calls. They are registered by now."""
    _, set_state, own_state = state
    set_state(function, own_state)


def named(name: str) -> Callable[..., Any]:
    """The function called `package.module.function` or `package.module:function`."""
    module, colon, attributes = name.partition(":")
    if colon:
        __import__(module)  # Unlike `import_module`, it leaves the import system out of tracebacks.
        found: Any = sys.modules[module]
    else:
        found, attributes = _longest_module(name)
    for attribute in attributes.split(".") if attributes else ():
        if not hasattr(found, attribute):
            raise AttributeError(_missing(found, attribute))
        found = getattr(found, attribute)
    if not callable(found):
        raise TypeError(f"{name} is a {type(found).__name__}, not a function; name a function in it")
    function: Callable[..., Any] = found
    return function


def _longest_module(name: str) -> tuple[ModuleType, str]:
    """Unlike `pkgutil.resolve_name`, lets out the error of a module that exists and fails to import."""
    module, *rest = name.split(".")
    if not rest and hasattr(builtins := sys.modules["builtins"], module):
        return builtins, module
    __import__(module)
    while rest and not hasattr(sys.modules[module], rest[0]):
        is_package = hasattr(sys.modules[module], "__path__")
        if not is_package or importlib.util.find_spec(f"{module}.{rest[0]}") is None:
            break
        module += f".{rest.pop(0)}"
        __import__(module)
    return sys.modules[module], ".".join(rest)


def _missing(owner: Any, attribute: str) -> str:
    import difflib

    file = getattr(owner, "__file__", None)
    where = file if file and not is_library(file) else getattr(owner, "__name__", type(owner).__name__)
    near = difflib.get_close_matches(attribute, dir(owner), n=1)
    return f"{where} has no function {attribute!r}" + (f"; did you mean {near[0]!r}?" if near else "")
