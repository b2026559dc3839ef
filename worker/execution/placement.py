"""Makes a call ready for the worker's device."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
from collections import UserDict
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from opscope.hooks.frameworks.registry import FRAMEWORKS
from opscope.hooks.frameworks.tensors import tensors_owning
from opscope.hooks.libraries import is_library
from opscope.hooks.serialization.codec import PLAIN
from opscope.worker.call import Call


def placed_call(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], device: str
) -> Call:
    """Moves tensors and modules to `device`, and names it to a function of the user's that asks."""
    while isinstance(function, functools.partial):
        args, kwargs = (*function.args, *args), {**function.keywords, **kwargs}
        function = function.func
    if device != "cpu":  # Which is where everything arrives.
        function, args, kwargs = place((function, args, kwargs), device, {})
    if "device" not in kwargs and _wants_device(function, len(args)):
        kwargs = {**kwargs, "device": device}
    return Call(function, args, kwargs)


def place(value: Any, device: str, moved: dict[int, Any]) -> Any:
    """`value` with its tensors on `device`. `moved` keeps a tensor that is given twice one tensor."""
    if type(value) in PLAIN:
        return value
    if id(value) not in moved:
        moved[id(value)] = value  # What a container that holds itself will find.
        moved[id(value)] = _move(value, device, functools.partial(place, device=device, moved=moved))
    return moved[id(value)]


def _move(value: Any, device: str, inner: Callable[[Any], Any]) -> Any:
    if (owner := tensors_owning(value)) and not isinstance(value, tuple):
        return owner.place(value, device)
    if isinstance(value, MethodType):
        return MethodType(value.__func__, inner(value.__self__))
    if isinstance(value, list | tuple):
        items = [inner(item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return getattr(value, "_make", type(value))(items)
    if isinstance(value, dict | UserDict):
        value, old = copy.copy(value), value
        for key, item in old.items():
            value[key] = inner(item)
    elif dataclasses.is_dataclass(type(value)):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, inner(getattr(value, field.name, None)))
    return value


def _wants_device(function: Callable[..., Any], given: int) -> bool:
    if type(function) is MethodType:
        function, given = function.__func__, given + 1
    if hasattr(function, "__wrapped__"):
        function = inspect.unwrap(function)
    if type(function) is not FunctionType:
        return False
    code = function.__code__
    if "device" not in code.co_varnames:
        return False
    unfilled = code.co_varnames[
        min(max(given, code.co_posonlyargcount), code.co_argcount) : code.co_argcount + code.co_kwonlyargcount
    ]
    return (
        "device" in unfilled
        and not is_library(code.co_filename)
        and str(function.__module__).partition(".")[0] not in FRAMEWORKS
    )
