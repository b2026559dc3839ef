"""Cuts some nodes out of a graph, as a graph of their own whose inputs are what eager execution gave them."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from opscope.hooks.adapters.torch.compiled import internals
from opscope.hooks.adapters.torch.compiled.eager import EagerRun, Facts
from opscope.hooks.adapters.torch.compiled.graph import CALLS
from opscope.hooks.adapters.torch.compiled.inputs import Placement, placements_of, tensors_in
from opscope.hooks.adapters.torch.tensors import ADAPTER as TENSORS
from opscope.hooks.ops.arguments import TensorSlot
from opscope.hooks.ops.call import Array


class Cut(NamedTuple):
    module: fx.GraphModule
    template: tuple[Any, ...]
    """Its arguments, with a slot for each tensor."""
    arrays: list[Array]
    placements: list[Placement]

    @property
    def parameters(self) -> tuple[str, ...]:
        return tuple(map(internals.source_name, self.module.graph.find_nodes(op="placeholder")))


def ops_in(module: fx.GraphModule, facts: Mapping[str, Facts]) -> list[fx.Node]:
    """The nodes that make or change a tensor. Taking an item of a node's result counts as part of it."""
    calls = [node for node in module.graph.nodes if node.op in CALLS and not _is_item(node, facts)]
    return [node for node in calls if facts[node.name].dtypes or facts[node.name].writes]


def _is_item(node: fx.Node, facts: Mapping[str, Facts]) -> bool:
    source = node.args[0] if node.target is operator.getitem else None
    return isinstance(source, fx.Node) and facts[source.name].is_container


class Cutter(EagerRun):
    """Builds the cut while it runs the whole graph. `facts` are those of an earlier run."""

    def __init__(
        self,
        module: fx.GraphModule,
        devices: Sequence[torch.device],
        facts: Mapping[str, Facts],
        chosen: Collection[fx.Node],
        apart: bool,
    ) -> None:
        super().__init__(module, devices)
        self._earlier, self._apart = facts, apart
        self._ops, self._chosen = set(ops_in(module, facts)), set(chosen)
        self._cut = fx.Graph()
        self._start = self._cut.create_node("output", "output", ((),))
        self._copies: dict[fx.Node, Any] = {}
        self._results: list[fx.Node] = []
        self._numbers: list[fx.Node] = []
        self._template: dict[fx.Node, Any] = {}
        self._tensors: list[torch.Tensor] = []
        self._arrays: list[Array] = []
        self._parts: dict[str, Any] = {}

    def cut(self, args: Sequence[Any]) -> Cut:
        self.run(*args)
        self._cut.erase_node(self._start)
        self._cut.output(tuple(self._results))
        for node in reversed(self._numbers):
            if not node.users:
                self._template.pop(node, None)
                self._cut.erase_node(node)
        placements = placements_of(self._tensors)
        if self._apart:  # Each has memory of its own.
            alone: dict[str, Any] = {"offset": 0, "is_view": False, "base": None}
            placements = [each._replace(storage=n, same_as=n, **alone) for n, each in enumerate(placements)]
        return Cut(
            fx.GraphModule(self._parts, self._cut), tuple(self._template.values()), self._arrays, placements
        )

    def run_node(self, n: fx.Node) -> Any:
        facts, first = self._earlier[n.name], next(iter(n.all_input_nodes), n)
        if (
            n.op == "output" and self._chosen == self._ops and not self._apart
        ):  # The graph's own, in its order.
            outputs: Any = fx.map_arg(n.args[0], lambda source: self._argument(n, source))
            self._results = list(outputs)
        if n.op == "placeholder" and (n.meta["is_float"] or not facts.dtypes):
            value = super().run_node(n)
            self._copies[n] = self._input(n, float(value) if n.meta["is_float"] else value)
            return value
        if n.target == "item" and first.meta["is_float"]:
            self._copies[n] = self._copies[first]
            return super().run_node(n)
        if not self._is_kept(n):
            return super().run_node(n)
        copy = self._copies[n] = self._cut.node_copy(n, lambda source: self._argument(n, source))
        if facts.dtypes and not facts.is_container and self._is_result(n):
            self._results.append(copy)
        if isinstance(value := super().run_node(n), int | float):
            self._numbers.append(copy)
        return value

    def _is_kept(self, node: fx.Node) -> bool:
        if node.op not in CALLS:
            return False
        if node in self._ops:
            return node in self._chosen
        if _is_item(node, self._earlier):
            return node.args[0] in self._copies
        # It switches a mode, such as autocast, or works out a number.
        return all(source in self._copies for source in node.all_input_nodes)

    def _is_result(self, node: fx.Node) -> bool:
        if not node.users:
            return not self._earlier[node.name].writes
        return self._apart or any(user not in self._chosen for user in node.users)

    def _argument(self, node: fx.Node, source: fx.Node) -> Any:
        if source.op == "get_attr":
            self._parts[str(source.target)] = self.env[source]
            return self._cut.node_copy(source)
        takes_its_own = self._apart and node in self._chosen and bool(self._earlier[source.name].dtypes)
        if source in self._copies and not takes_its_own and not source.meta["is_float"]:
            return self._copies[source]
        value = self.env[source]
        if not tensors_in(value):
            return value
        given = fx.node.map_aggregate(value, lambda each: self._input(source, each))
        if not takes_its_own and not source.meta["is_float"]:
            self._copies[source] = given
        return given

    def _input(self, source: fx.Node, value: Any) -> Any:
        with self._cut.inserting_before(self._start):
            placeholder = self._cut.create_node("placeholder", source.name, name=source.name)
        placeholder.target = placeholder.name
        placeholder.meta = {"is_float": False, "earlier": source.meta.get("earlier")}
        if isinstance(value, torch.Tensor):
            self._template[placeholder] = TensorSlot(len(self._tensors), "torch")
            self._tensors.append(value)
            self._arrays.append(TENSORS.to_numpy(value).copy())
        else:
            self._template[placeholder] = value
            self._numbers.append(placeholder)
        return placeholder
