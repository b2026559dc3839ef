"""Compiles a graph again through `torch.compile`, as a repro's script does."""

from __future__ import annotations

import contextlib
import itertools
import re
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from opscope.hooks.adapters.torch.compiled import internals
from opscope.hooks.adapters.torch.compiled.graph import function_of

_numbers = itertools.count()
"""Dynamo remembers which sizes vary by a function's file and line, so each graph gets a file name."""


@dataclass
class Compilation:
    """How the user compiled a region."""

    backend: internals.Backend
    settings: Mapping[str, Any]
    """The compiler's, by their full names, where they are not the defaults."""
    dynamic: bool
    """Whether a size or a number was left symbolic."""
    cached: bool = False
    """Whether to compile it again with the caches on, after a call with other floats has filled them."""
    reused: dict[str, Callable[..., Any]] = field(default_factory=dict)

    @property
    def settings_again(self) -> dict[str, Any]:
        return {**self.settings, **({} if self.cached else internals.NO_CACHES)}


class How(NamedTuple):
    """What to do otherwise than the user did."""

    stage: str = ""
    """Stop after it."""
    backend: str = ""
    settings: Mapping[str, Any] = types.MappingProxyType({})
    static: bool = False
    plain: bool = False
    """Leave out the mode and the options."""
    rewrite: Callable[[fx.GraphModule], fx.GraphModule] | None = None


@contextlib.contextmanager
def compile_again(
    module: fx.GraphModule, compilation: Compilation, how: How, reuse: bool = False
) -> Iterator[tuple[Callable[..., Any], list[str]]]:
    """Gives the compiled function, and the names of the kernels that calling it generates.

    With `reuse`, a graph with the same code is compiled only once.
    """
    backend, options = compilation.backend.function, compilation.backend.options
    settings = {**compilation.settings_again, **how.settings}
    if how.stage or how.backend:
        backend, options = how.backend or internals.stage_backend(how.stage), {}
    with internals.compiling_apart(settings) as kernels:
        key = repr((module.code, how))
        compiled = compilation.reused.get(key) or torch.compile(
            _function_of(how.rewrite(module) if how.rewrite else module),
            backend=backend,
            dynamic=compilation.dynamic and not how.static,
            fullgraph=not how.rewrite,
            **({} if how.plain else options),
        )
        if reuse:
            compilation.reused[key] = compiled
        yield compiled, kernels


def _function_of(module: fx.GraphModule) -> Callable[..., Any]:
    """With code of its own, since Dynamo keeps what it compiles with the code."""
    code = module.graph.python_code("self")
    names = {**code.globals, "self": module}
    exec(compile(as_function(code.src, "graph"), f"<graph {next(_numbers)}>", "exec"), names)
    function: Callable[..., Any] = names["graph"]
    return function


def as_function(source: str, name: str) -> str:
    """A graph's generated method as a plain function."""
    return re.sub(r"def forward\(self(, )?", f"def {name}(", source, count=1)


def eager_lines(names: Collection[str], module: fx.GraphModule) -> fx.GraphModule:
    """A copy in which the named nodes are left to eager execution."""
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    graph.output(graph.graph_copy(module.graph, copies))
    for node, copy in copies.items():
        if node.name in names:
            copy.op, copy.target = "call_function", _uncompiled(function_of(node))
    return fx.GraphModule(module, graph)


def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    def eagerly(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    disabled: Callable[..., Any] = torch.compiler.disable(eagerly)
    return disabled
