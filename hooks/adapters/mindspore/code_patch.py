"""Reroutes calls of MindSpore's functions, and puts them back.

MindSpore has no hook that sees every op. Replacing `ops.relu` in its module would miss each name that was
imported earlier, and would leave the replacement in each name that is imported meanwhile. So a detour keeps
the function object, and exchanges its code.
"""

from __future__ import annotations

import functools
import linecache
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any, Protocol

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Handler = Callable[[Function, Args, Kwargs], Any]
"""Is given the function as it was, and a call's arguments."""

# Named so as not to be taken for the user's code. MindSpore's tracing jit needs the source of every frame.
_STUB_FILE = "<frozen opscope detour>"


class Detour(Protocol):
    def lay(self) -> None: ...

    def lift(self) -> None: ...


class Detours:
    """A context manager that keeps some detours laid while any thread is inside it."""

    def __init__(self, plan: Callable[[], Iterable[Detour]]) -> None:
        self._plan = plan
        self._detours: list[Detour] = []
        self._lock = threading.RLock()
        self._users = self._lifters = 0

    def __enter__(self) -> None:
        self._count(users=1)

    def __exit__(self, *_: object) -> None:
        self._count(users=-1)

    @contextmanager
    def lifted(self) -> Iterator[None]:
        self._count(lifters=1)
        try:
            yield
        finally:
            self._count(lifters=-1)

    def _count(self, users: int = 0, lifters: int = 0) -> None:
        with self._lock:
            was_laid = self._users and not self._lifters
            if users > 0 and not self._users:
                self._detours = list(self._plan())  # Afresh, since a back end may have replaced an op.
            self._users += users
            self._lifters += lifters
            if self._users and not self._lifters:
                if not was_laid:
                    for each in self._detours:
                        each.lay()
            elif was_laid:
                for each in self._detours:
                    each.lift()


def detour(owner: Any, name: str, handler: Handler) -> Detour:
    """For the function or method `name` of a module or a class."""
    if name in vars(owner):
        function = vars(owner)[name]
        return _CodeDetour(getattr(function, "__func__", function), handler)
    return _InheritedDetour(owner, name, handler)


class _CodeDetour:
    """For a function written in Python, under every name that it has."""

    def __init__(self, function: FunctionType, handler: Handler) -> None:
        code = function.__code__
        original = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
        original.__kwdefaults__ = function.__kwdefaults__
        stub = _stub(len(code.co_freevars))
        # The stub runs with the function's globals, so it carries its handler as a constant.
        route = functools.partial(handler, original)
        constants = tuple(route if constant is Ellipsis else constant for constant in stub.co_consts)
        self._function, self._original = function, original
        self._stub = stub.replace(co_consts=constants, co_name=code.co_name)

    def lay(self) -> None:
        self._function.__code__ = self._stub
        vars(self._function).setdefault("__wrapped__", self._original)  # For `inspect.signature`.

    def lift(self) -> None:
        self._function.__code__ = self._original.__code__
        if vars(self._function).get("__wrapped__") is self._original:
            del self._function.__wrapped__  # type: ignore[attr-defined]


class _InheritedDetour:
    """For a method that a class inherits, such as one written in C."""

    def __init__(self, owner: type, name: str, handler: Handler) -> None:
        def method(*args: Any, **kwargs: Any) -> Any:
            return handler(getattr(super(owner, owner), name), args, kwargs)

        self._owner, self._name = owner, name
        self._method = functools.wraps(getattr(owner, name))(method)

    def lay(self) -> None:
        setattr(self._owner, self._name, self._method)

    def lift(self) -> None:
        if vars(self._owner).get(self._name) is self._method:  # The user may have put their own there since.
            delattr(self._owner, self._name)


@functools.cache
def _stub(free_variables: int) -> CodeType:
    """Code that passes its arguments to the constant `...`. A function's code must fit its closure."""
    names = "".join(f"free{number}, " for number in range(free_variables))
    source = (
        f"def enclosing({names}):\n"
        "    def stub(*args, **kwargs):\n"
        "        route = ...\n"
        "        return route(args, kwargs)\n"
        f"        ({names})\n"
    )
    linecache.cache[_STUB_FILE] = (len(source), None, source.splitlines(keepends=True), _STUB_FILE)
    code = compile(source, _STUB_FILE, "exec")
    for _ in ("enclosing", "stub"):
        code = next(constant for constant in code.co_consts if isinstance(constant, CodeType))
    return code
