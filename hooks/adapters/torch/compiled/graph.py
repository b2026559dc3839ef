"""Dynamo's graphs as opscope keeps them: copied before a backend can change them, and holding no tensor."""

from __future__ import annotations

import importlib
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from opscope.hooks.adapters.torch.capture.graph_lines import traced_site
from opscope.hooks.adapters.torch.capture.op_catalog import Ops, classify
from opscope.hooks.adapters.torch.compiled import internals
from opscope.hooks.ops.op import Op

CALLS = ("call_function", "call_method")
_WRAPPERS = {"tag_activation_checkpoint": 1, "wrap_activation_checkpoint": 1, "wrap": 1, "invoke_subgraph": 2}
"""Higher-order ops that only call their body, with the position of the body's first argument."""


def copied(module: fx.GraphModule) -> tuple[fx.GraphModule, list[torch.Tensor]]:
    """A copy in which the tensors that the graph holds are further inputs, and those tensors."""
    graph, parts, held = fx.Graph(), {}, []
    copies: dict[fx.Node, fx.Node] = {}
    nodes = sorted(module.graph.nodes, key=lambda node: not _is_input(module, node))
    for node in sorted(nodes, key=lambda node: node.op != "placeholder"):
        if node.op == "get_attr" and _is_input(module, node):
            held.append(operator.attrgetter(node.target)(module))
            copy = graph.placeholder(node.name)
        elif node.op == "placeholder":
            copy = graph.placeholder(node.name)
        else:
            copy = graph.node_copy(node, copies.__getitem__)
            if node.op in ("get_attr", "call_module"):
                part = operator.attrgetter(node.target)(module)
                parts[node.target] = copied(part)[0] if _is_body(part) else part
        is_float = node.op == "placeholder" and internals.is_float_argument(node)
        copy.meta, copy.type = {"site": traced_site(node), "is_float": is_float}, None
        copies[node] = copy
    whole = fx.GraphModule(parts, graph)
    whole.meta["break"] = internals.break_of(module)
    return whole, held


def _is_input(module: fx.GraphModule, node: fx.Node) -> bool:
    return node.op == "get_attr" and isinstance(operator.attrgetter(str(node.target))(module), torch.Tensor)


def _is_body(part: object) -> bool:
    return isinstance(part, fx.GraphModule) and not any(_is_input(part, node) for node in part.graph.nodes)


def inlined(module: fx.GraphModule) -> fx.GraphModule:
    """`module` with the bodies of its checkpoints in their place. Itself, if it has none."""
    if not any(map(_wraps, module.graph.nodes)):
        return module
    graph: fx.Graph = fx.Graph()
    parts: dict[str, Any] = {}

    def splice(source: fx.GraphModule, given: list[Any] | None) -> Any:
        values: dict[fx.Node, Any] = {}
        if given is not None:
            values.update(zip(source.graph.find_nodes(op="placeholder"), given, strict=False))
        for node in source.graph.nodes:
            if node in values or any(_wraps(user) and user.args[0] is node for user in node.users):
                continue
            if node.op == "output":
                return fx.map_arg(node.args[0], values.__getitem__)
            if start := _wraps(node):
                arguments = list(fx.map_arg(node.args[start:], values.__getitem__))
                values[node] = splice(getattr(source, node.args[0].target), arguments)
            elif node.target is operator.getitem and _wraps(node.args[0]):
                values[node] = values[node.args[0]][node.args[1]]
            elif node.op == "get_attr":
                parts[name := f"body_{len(parts)}"] = operator.attrgetter(node.target)(source)
                values[node] = graph.node_copy(node)
                values[node].target = name
            else:
                values[node] = graph.node_copy(node, values.__getitem__)

    graph.output(splice(module, None))
    return fx.GraphModule(parts, graph)


def _wraps(node: object) -> int:
    return _WRAPPERS.get(higher_order_name(node), 0) if isinstance(node, fx.Node) else 0


def higher_order_name(node: fx.Node) -> str:
    return node.target.name() if isinstance(node.target, torch._ops.HigherOrderOperator) else ""


def function_of(node: fx.Node) -> Callable[..., Any]:
    """What a call's node calls with its arguments."""
    if isinstance(name := node.target, str):
        return lambda owner, *args, **kwargs: getattr(owner, name)(*args, **kwargs)
    return name


def op_of(node: fx.Node) -> Op:
    """The op that an eager run would record for a call's node."""
    target = node.target
    if isinstance(target, str):
        target = getattr(torch.Tensor, target, None) or target
    elif getattr(target, "__module__", None) == "_operator":
        target = getattr(torch.Tensor, f"__{target.__name__.rstrip('_')}__", target)
    name = higher_order_name(node) or getattr(target, "__name__", str(target))
    known = classify(target) if callable(target) and not higher_order_name(node) else None
    if isinstance(known, Ops):
        return known.in_place if node.kwargs.get("inplace") or node.kwargs.get("out") else known.plain
    return Op(name, name, "torch")


class _Named(NamedTuple):
    """Stands for an operator in a pickle, which cannot hold one."""

    name: str
    module: str = "torch"
    """The one that registers it."""


class _Value(NamedTuple):
    """Stands for a node's value in a pickle. Pickle would recurse along the whole graph."""

    name: str


def packed(module: fx.GraphModule) -> Any:
    """A graph as something that can be pickled. `unpacked` gives it back."""

    def pack(value: Any) -> Any:
        if isinstance(value, torch._ops.HigherOrderOperator):
            return _Named(f"higher_order.{value.name()}", type(value).__module__)
        if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return _Named(str(value))
        return _Value(value.name) if isinstance(value, fx.Node) else value

    nodes = [
        (node.op, node.name, pack(node.target), fx.node.map_aggregate((node.args, node.kwargs), pack))
        for node in module.graph.nodes
    ]
    names = [node.target for node in module.graph.nodes if node.op in ("get_attr", "call_module")]
    parts = {name: operator.attrgetter(name)(module) for name in names}
    bodies = {name: packed(part) for name, part in parts.items() if _is_body(part)}
    return nodes, bodies, {name: part for name, part in parts.items() if name not in bodies}


def unpacked(data: Any, replacements: dict[str, Callable[..., Any]]) -> fx.GraphModule:
    """`replacements` are called in place of the registered ops that they name, such as `torch.ops.my.rms`."""
    nodes, bodies, parts = data
    graph = fx.Graph()
    values: dict[str, fx.Node] = {}

    def unpack(value: Any) -> Any:
        if isinstance(value, _Named):
            if replacement := replacements.get(f"torch.ops.{value.name}"):
                return _as_function(replacement)
            importlib.import_module(value.module)
            return operator.attrgetter(value.name)(torch.ops)
        if isinstance(value, _Value):
            return values[value.name]
        if isinstance(value, slice):
            return slice(*map(unpack, (value.start, value.stop, value.step)))
        if isinstance(value, dict):
            return {key: unpack(item) for key, item in value.items()}
        is_sequence = isinstance(value, list) or type(value) is tuple
        return type(value)(map(unpack, value)) if is_sequence else value

    for op, name, target, arguments in nodes:
        args, kwargs = unpack(arguments)
        values[name] = graph.create_node(op, unpack(target), args, kwargs, name)
        values[name].meta["name"] = name
    return fx.GraphModule(
        {**parts, **{name: unpacked(body, replacements) for name, body in bodies.items()}}, graph
    )


def _as_function(target: Callable[..., Any]) -> Callable[..., Any]:
    """A graph can call only what has a name, which a lambda or a partial has not."""

    def reference(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    return reference
