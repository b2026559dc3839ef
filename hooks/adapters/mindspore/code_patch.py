"""Patches MindSpore's functions by swapping their code.

MindSpore has no hook that sees every op. Replacing `ops.relu` in its module would miss each name that was
imported earlier, and would leave the replacement in each name that is imported meanwhile. So a patch keeps
the function object, and exchanges its code.
"""

from __future__ import annotations

import functools
import linecache
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from opscope.hooks.recording.patch import AttributePatch, Reversible

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Handler = Callable[[Function, Args, Kwargs], Any]
"""Is given the function as it was, and a call's arguments."""

# Named so as not to be taken for the user's code. MindSpore's tracing jit needs the source of every frame.
_STUB_FILE = "<frozen opscope patch>"


def patch_calls(owner: Any, name: str, handler: Handler) -> Reversible:
    """Sends the calls of the function or method `name` of a module or a class to `handler`."""
    if name in vars(owner):
        function = vars(owner)[name]
        return _CodePatch(getattr(function, "__func__", function), handler)

    @functools.wraps(getattr(owner, name))
    def inherited(*args: Any, **kwargs: Any) -> Any:  # Such as a method that is written in C.
        return handler(getattr(super(owner, owner), name), args, kwargs)

    return AttributePatch(owner, name, lambda _: inherited)


class _CodePatch:
    """For a function written in Python, under every name that it has."""

    def __init__(self, function: FunctionType, handler: Handler) -> None:
        code = function.__code__
        original = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
        original.__kwdefaults__ = function.__kwdefaults__
        stub = _stub(len(code.co_freevars))
        # The stub runs with the function's globals, so it carries its handler as a constant.
        handle = functools.partial(handler, original)
        constants = tuple(handle if constant is Ellipsis else constant for constant in stub.co_consts)
        self._function, self._original = function, original
        self._stub = stub.replace(co_consts=constants, co_name=code.co_name)

    def apply(self) -> None:
        self._function.__code__ = self._stub
        vars(self._function).setdefault("__wrapped__", self._original)  # For `inspect.signature`.

    def undo(self) -> None:
        self._function.__code__ = self._original.__code__
        if vars(self._function).get("__wrapped__") is self._original:
            del self._function.__wrapped__  # type: ignore[attr-defined]


@functools.cache
def _stub(free_variables: int) -> CodeType:
    """Code that passes its arguments to the constant `...`. A function's code must fit its closure."""
    names = "".join(f"free{number}, " for number in range(free_variables))
    source = (
        f"def enclosing({names}):\n"
        "    def stub(*args, **kwargs):\n"
        "        handle = ...\n"
        "        return handle(args, kwargs)\n"
        f"        ({names})\n"
    )
    linecache.cache[_STUB_FILE] = (len(source), None, source.splitlines(keepends=True), _STUB_FILE)
    code = compile(source, _STUB_FILE, "exec")
    for _ in ("enclosing", "stub"):
        code = next(constant for constant in code.co_consts if isinstance(constant, CodeType))
    return code
