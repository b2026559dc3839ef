"""Finds the function that a table names, and tells a missing library from a misspelt name."""

from __future__ import annotations

import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opscope.hooks.frameworks.caller import Caller, NotInstalled
from opscope.hooks.frameworks.registry import FRAMEWORKS, adapter, provides
from opscope.hooks.frameworks.tensors import Tensors
from opscope.hooks.ops.arguments import leaves
from opscope.worker.cases.case import BadCase
from opscope.worker.user_code.wire import named

# Nearly every module imports NumPy, so any other framework is the better sign.
_BY_PRECEDENCE = sorted(FRAMEWORKS, key=lambda framework: framework == "numpy")


def find_function(name: str, column: str) -> Callable[..., Any]:
    """Raises `NotInstalled` for a missing library, and `BadCase` for a name that an installed one lacks."""
    library = name.partition(".")[0]
    if library not in sys.modules and importlib.util.find_spec(library) is None:
        raise NotInstalled(f"{library} is not installed on the worker")
    if provides(library, Caller):
        adapter(library, Caller).load(name)
    try:
        return named(name)
    except (AttributeError, TypeError) as error:
        raise BadCase(column, f"{name}: {error}") from None
    except (ImportError, SyntaxError) as error:
        raise BadCase(column, f"{library} is installed, and importing it failed: {error}") from None


def framework_of(name: str, function: Callable[..., Any]) -> str:
    """Whose tensors a function takes: going by its name, its type, its module's imports, or what there is."""
    for signs in _signs(name, function):
        for framework in _BY_PRECEDENCE:
            if any(sign.startswith(framework) for sign in signs):
                return framework
    return next(framework for framework in _BY_PRECEDENCE if importlib.util.find_spec(framework))


def op_name(name: str) -> str:
    """What a trace calls the function with this dotted name."""
    library = name.partition(".")[0]
    return adapter(library, Caller).op_name(name) if provides(library, Caller) else name.rpartition(".")[2]


def is_in_place(name: str) -> bool:
    return op_name(name).endswith("_") and not name.endswith("__")


def tensors_in(result: Any, framework: str) -> list[Any]:
    """What a call returned, as tensors. A plain number, as `equal` gives, is one with no axes."""
    tensors = adapter(framework, Tensors)
    return [
        leaf if tensors.is_tensor(leaf) else tensors.from_numpy(np.asarray(leaf))
        for leaf in leaves(result)
        if tensors.is_tensor(leaf) or isinstance(leaf, int | float | complex | np.generic)
    ]


def _signs(name: str, function: Callable[..., Any]) -> Iterator[list[str]]:
    """Names of modules that tell of a function's framework, the surest first."""
    yield [name]
    yield [type(function).__module__]
    values = getattr(inspect.getmodule(function), "__dict__", {}).values()
    yield [module.__name__ for module in map(inspect.getmodule, list(values)) if module]
