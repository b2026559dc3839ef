"""A graph and its compilation as source code, for a repro."""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Iterator
from typing import Any

from torch import fx

from opscope.hooks.adapters.torch.compiled import internals
from opscope.hooks.adapters.torch.compiled.cutting import Cut
from opscope.hooks.adapters.torch.compiled.inputs import storage_sizes
from opscope.hooks.adapters.torch.compiled.recompiling import Compilation, as_function

_FREEING = re.compile(r";  [\w =]+ = None$", re.MULTILINE)
_EMPTY_CACHES = "import uuid\ntorch.compiler.config.cache_key_tag = uuid.uuid4().hex  # Start with no entry."
_SIGNATURE = """\
def signature(function, inputs):
    \"\"\"Of each result: the dtype, whether it takes a gradient, whose memory it shares, and where.\"\"\"
    inputs = [writable(each.detach()) for each in inputs]
    results = tensors_in(call(function, inputs))
    memory = [each.untyped_storage().data_ptr() for each in inputs + results]
    shares = [memory.index(address) for address in memory[len(inputs) :]]
    offsets = [each.storage_offset() if first < len(inputs) else None for each, first in zip(results, shares)]
    return [(each.dtype, each.requires_grad, *place) for each, *place in zip(results, shares, offsets)]


def op(inputs):
    eager, got = signature(graph, inputs), signature(compiled, inputs)
    print(f"eager:    {eager}\\ncompiled: {got}")
    return torch.tensor(eager == got)
"""


def earlier_template(cut: Cut, compilation: Compilation) -> tuple[Any, ...] | None:
    """The arguments with the floats of the call that compiled the region or filled the caches, if others."""

    def before(node: fx.Node, given: Any) -> Any:
        if type(given) is not float or node.meta["earlier"] is None:
            return given
        return (given * 0.75 or 0.25) if compilation.cached else node.meta["earlier"]

    earlier = tuple(map(before, cut.module.graph.find_nodes(op="placeholder"), cut.template))
    return None if earlier == cut.template else earlier


def source_of(cut: Cut, compilation: Compilation, grad_enabled: bool, mismatch: bool) -> str:
    backend = compilation.backend
    arguments = {**backend.options, "dynamic": compilation.dynamic, "fullgraph": True}
    given = repr(backend.function) if isinstance(backend.function, str) else "find(FUNCTION)"
    lines = [
        *(f"import {module}" for module in internals.CONFIGS),
        *dict.fromkeys(_imports(cut.module)),
        "",
        *(f"{name} = {value!r}" for name, value in compilation.settings_again.items() if _is_literal(value)),
        *([_EMPTY_CACHES] if compilation.cached else []),
        "\n",
        *_definitions("graph", cut.module),
        "def compiled(*args):",
        f"    return torch.compile(graph, backend={given}, {_keywords(arguments)})(*args)",
        "\n",
        "def call(function, inputs):",
        *(f"    {line}" for line in _layout(cut)),
        f"    with torch.set_grad_enabled({grad_enabled}):",
    ]
    if earlier := earlier_template(cut, compilation):
        lines.append(f"        function({_copies(earlier)})  # An earlier call, with other numbers.")
    lines += [
        "        torch.manual_seed(0)",
        f"        return function({', '.join(map(repr, cut.template))})",
        "\n",
    ]
    return "\n".join(
        [*lines, _SIGNATURE if mismatch else "def op(inputs):\n    return call(compiled, inputs)\n"]
    )


def _definitions(name: str, module: fx.GraphModule) -> Iterator[str]:
    """The graph as a function, after the bodies of its higher-order ops."""
    code = _FREEING.sub("", module.graph.python_code("self").src.strip())
    for part, body in module.named_children():
        if isinstance(body, fx.GraphModule):
            yield from _definitions(f"{name}_{part}", body)
            code = code.replace(f"self.{part}", f"{name}_{part}")
    yield as_function(code, name) + "\n\n"


def _imports(module: fx.GraphModule) -> Iterator[str]:
    for code in (
        part.graph.python_code("self") for part in module.modules() if isinstance(part, fx.GraphModule)
    ):
        for name, value in code.globals.items():
            if name == "torch" or not re.search(rf"(?<![\w.]){name}\b(?! =)", code.src):
                continue
            if inspect.ismodule(value):
                yield f"import {value.__name__} as {name}"
            elif isinstance(value, float):
                yield f"{name} = float({str(value)!r})"
            else:
                yield f"from {value.__module__} import {value.__name__} as {name}"


def _layout(cut: Cut) -> Iterator[str]:
    """Statements that give the inputs their offsets, their shared memory and their gradients."""
    sizes = storage_sizes(cut.arrays, cut.placements)
    shared = {place.storage for n, place in enumerate(cut.placements) if place.storage != n or place.offset}
    for first in sorted(shared):
        yield f"memory{first} = inputs[{first}].detach().new_zeros({sizes[first]})"
    order = sorted(
        enumerate(cut.placements), key=lambda item: (item[1].same_as != item[0], item[1].base is not None)
    )
    for n, place in order:
        view = f"as_strided({cut.arrays[n].shape}, {place.strides}, {place.offset})"
        if place.same_as != n:
            yield f"inputs[{n}] = inputs[{place.same_as}]"
        elif place.base is not None:
            yield f"inputs[{n}] = inputs[{place.base}].{view}"
        elif place.storage in shared:
            view += "" if place.is_view else ".detach()"
            yield f"inputs[{n}] = memory{place.storage}.{view}.copy_(inputs[{n}])"
        elif not place.is_view and not place.requires_grad:  # A view's symbolic sizes have other names.
            yield f"inputs[{n}] = inputs[{n}].detach()"
    for n, place in enumerate(cut.placements):
        if place.requires_grad:
            yield f"inputs[{n}].requires_grad_()"


def _copies(template: tuple[Any, ...]) -> str:
    return ", ".join(
        repr(each) if isinstance(each, int | float) else f"{each!r}.clone()" for each in template
    )


def _keywords(arguments: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items() if _is_literal(value))


def _is_literal(value: object) -> bool:
    try:
        ast.literal_eval(repr(value))
    except (SyntaxError, ValueError):
        return False
    return True
