"""Finds a graph that Dynamo's guards let run again although the program has changed, by tracing it anew.

Tracing runs none of the program, so nothing happens twice. Two traces of the same program may differ in form,
as one with symbolic sizes does, so a graph is stale only if both its calls and its results differ.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import fx

from opscope.hooks.adapters.torch.compiled import internals
from opscope.hooks.adapters.torch.compiled.eager import EagerRun
from opscope.hooks.adapters.torch.compiled.graph import CALLS, copied, inlined, op_of
from opscope.hooks.adapters.torch.compiled.inputs import differentiable, placed, placements_of, tensors_in
from opscope.hooks.adapters.torch.tensors import ADAPTER as TENSORS
from opscope.hooks.ops.call import Array

_FIRST_CALLS = 4
_OPS_PER_CALL = 25


class Difference(NamedTuple):
    """The first call in which a stale graph and the program part."""

    node: fx.Node
    message: str


def is_due(calls: int, ops: int) -> bool:
    """A trace costs several audits of its graph, so traces grow rarer, and start late for a large one."""
    return (calls <= _FIRST_CALLS or calls.bit_count() == 1) and ops <= calls * _OPS_PER_CALL


def difference(
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    arrays: Sequence[Array],
    caller: FrameType,
    devices: Sequence[torch.device],
) -> Difference | None:
    """`caller` has just called `graph` with `inputs`, whose tensors held `arrays` before that call."""
    traced = internals.traced_again(caller)
    if traced is None or internals.break_of(traced[0]) != graph.meta["break"]:
        return None
    fresh, held = copied(traced[0])
    fresh_inputs = [*traced[1], *held]
    if fresh.code == graph.code and list(map(id, fresh_inputs)) == list(map(id, inputs)):
        return None
    before = dict(zip(map(id, tensors_in(inputs)), arrays, strict=True))
    shared = [tensor for tensor in tensors_in(fresh_inputs) if id(tensor) in before]
    old, new = _Run(inlined(graph), devices), _Run(inlined(fresh), devices)
    if _agree(old.results(inputs, before, shared), new.results(fresh_inputs, before, shared)):
        return None
    for was, now in itertools.zip_longest(old.calls, new.calls):
        if was is None:
            return Difference(now.node, f"the program now calls {now.text} here, and the graph does not")
        if now is None:
            return Difference(was.node, f"the graph calls {was.text} here, and the program no longer does")
        if was.text != now.text:
            return Difference(now.node, f"the program now calls {now.text} here, and the graph {was.text}")
    return None


class _Call(NamedTuple):
    node: fx.Node
    text: str


class _Tensor:
    def __repr__(self) -> str:
        return "tensor"


class _Run(EagerRun):
    """Notes each call that gives a tensor, with the numbers that its symbols stood for."""

    def __init__(self, module: fx.GraphModule, devices: Sequence[torch.device]) -> None:
        super().__init__(module, devices)
        self.calls: list[_Call] = []

    def results(
        self, inputs: Sequence[Any], before: dict[int, Array], shared: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        """The outputs of a run on copies, and the copies of the `shared` inputs, which it may change."""
        tensors = tensors_in(inputs)
        arrays = [before[id(each)] if id(each) in before else TENSORS.copy_to_numpy(each) for each in tensors]
        placements = placements_of(tensors)
        handed = differentiable(placed(arrays, placements), placements)
        copies = dict(zip(map(id, tensors), handed, strict=True))
        outputs = self.run(*(copies.get(id(each), each) for each in inputs))
        return [*tensors_in(outputs), *(copies[id(each)] for each in shared)]

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        if n.op in CALLS and tensors_in(value):
            args, kwargs = fx.node.map_aggregate(self.fetch_args_kwargs_from_env(n), _without_values)
            words = [*map(repr, args), *(f"{name}={each!r}" for name, each in kwargs.items())]
            self.calls.append(_Call(n, f"{op_of(n).name}({', '.join(words)})"))
        return value


def _without_values(value: Any) -> Any:
    return _Tensor() if isinstance(value, torch.Tensor | fx.GraphModule) else value


def _agree(old: list[torch.Tensor], new: list[torch.Tensor]) -> bool:
    try:
        torch.testing.assert_close(old, new, equal_nan=True)
    except AssertionError:
        return False
    return True
