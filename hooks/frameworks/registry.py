"""Finds the adapter of a framework.

An adapter is a folder in `hooks/adapters`, named as its framework is imported. Each module in it implements
one part, such as `Tensors`, and holds its implementation as `ADAPTER`. Parts load on first use, so that a
process pays only for the frameworks and the parts that it needs.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from typing import ClassVar, TypeVar

FRAMEWORKS = ("numpy", "torch", "mindspore")
_ADAPTERS = "opscope.hooks.adapters"


class Part:
    """One thing that opscope needs from a framework. Subclasses state the methods."""

    module: ClassVar[str]
    """The name of the module that implements this part in each adapter."""


P = TypeVar("P", bound=Part)


def provides(framework: str, part: type[Part]) -> bool:
    """Whether `framework` is known and its adapter implements `part`. Imports no framework."""
    return framework in FRAMEWORKS and _exists(framework, part.module)


@functools.cache
def _exists(framework: str, module: str) -> bool:
    return importlib.util.find_spec(f"{_ADAPTERS}.{framework}.{module}") is not None


def adapter(framework: str, part: type[P]) -> P:
    """`framework`'s implementation of `part`. Imports the framework."""
    if not provides(framework, part):
        raise LookupError(f"opscope has no {part.module} adapter for {framework!r}")
    implementation: P = importlib.import_module(f"{_ADAPTERS}.{framework}.{part.module}").ADAPTER
    return implementation


def in_use(part: type[P]) -> dict[str, P]:
    """The implementations of `part` for the frameworks that this process has already imported."""
    return {name: adapter(name, part) for name in FRAMEWORKS if name in sys.modules and provides(name, part)}
