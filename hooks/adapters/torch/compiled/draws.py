"""The random numbers of a compiled graph.

A compiler draws other numbers than eager execution does, and keeps none. But a graph of nothing but the same
draws, compiled alike and run from the same random state, gives the same numbers. The replay takes those.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from opscope.hooks.adapters.torch.capture.function_mode import undispatched
from opscope.hooks.adapters.torch.capture.op_catalog import Ops, Role, classify
from opscope.hooks.adapters.torch.compiled.graph import function_of, higher_order_name
from opscope.hooks.adapters.torch.compiled.inputs import tensors_in
from opscope.hooks.ops.op import Op
from opscope.hooks.ops.traits import RANDOM, traits_of

_SCALED_MASKS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)
_ATTENTION = functional.scaled_dot_product_attention
_ATTENTION_PARAMETERS = (
    "query",
    "key",
    "value",
    "attn_mask",
    "dropout_p",
    "is_causal",
    "scale",
    "enable_gqa",
)


class Draw(NamedTuple):
    """A call that gives nothing but random numbers. For a dropout that is its mask, from an input of ones."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def may_draw(node: fx.Node, op: Op) -> bool:
    traits = traits_of(op.name)
    return traits.random or not (traits.pointwise or traits.multilinear)


def draws_of(node: fx.Node, args: Any, kwargs: Any) -> list[Draw]:
    """Those of a node that has just drawn random numbers. It is run once more."""
    found: list[Draw] = []

    def note(draw: Draw, _: Callable[[torch.Tensor], Any], run: Callable[[], Any]) -> Any:
        found.append(draw)
        return run()

    if not higher_order_name(node):
        args, kwargs = fx.node.map_aggregate((args, kwargs), _detached_copy)
        with _Draws(note):
            function_of(node)(*args, **kwargs)
    return found


def feeding(numbers: Iterator[torch.Tensor]) -> TorchFunctionMode:
    """Inside it, each draw takes the next of `numbers`."""
    return _Draws(lambda _, use, __: use(next(numbers)))


def graph_of(draws: Sequence[Draw]) -> tuple[fx.GraphModule, list[torch.Tensor]]:
    """A graph that makes the draws, and its inputs."""
    graph, inputs = fx.Graph(), []

    def as_input(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        inputs.append(value)
        return graph.placeholder(f"like_{len(inputs)}")

    calls = [(function, *fx.node.map_aggregate((args, kwargs), as_input)) for function, args, kwargs in draws]
    nodes = []
    for function, args, kwargs in calls:
        if getattr(torch.Tensor, function.__name__, None) is function:
            nodes.append(graph.call_method(function.__name__, tuple(args), dict(kwargs)))
        else:
            nodes.append(graph.call_function(function, tuple(args), dict(kwargs)))
    graph.output(tuple(nodes))
    return fx.GraphModule({}, graph), inputs


def _detached_copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


class _Draws(TorchFunctionMode):
    """Calls `take(draw, use, run)` at each draw. `use(numbers)` gives the result, and `run()` draws one."""

    def __init__(self, take: Callable[[Draw, Callable[[torch.Tensor], Any], Callable[[], Any]], Any]) -> None:
        super().__init__()
        self._take = take

    def __torch_function__(self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        known = classify(function)
        if known is Role.COMPOSITE:
            with self:
                return undispatched(function)(*args, **kwargs)
        found = None
        if function in _SCALED_MASKS:
            found = _dropout(function, inspect.signature(function).bind(*args, **kwargs))
        elif function is _ATTENTION:
            found = _attention({**dict(zip(_ATTENTION_PARAMETERS, args, strict=False)), **kwargs})
        elif isinstance(known, Ops) and traits_of(known.plain.name).skip == RANDOM:
            into = tensors_in(list(known.plain.writes(args, kwargs))) if known.plain.writes else []
            found = Draw(function, args, kwargs), into[0].copy_ if into else torch.clone
        if found is None:
            return function(*args, **kwargs)
        return self._take(*found, lambda: function(*args, **kwargs))


def _dropout(function: Any, bound: inspect.BoundArguments) -> tuple[Draw, Callable[..., Any]] | None:
    bound.apply_defaults()
    tensor, rate, training, in_place = bound.args
    if not training or not 0 < rate < 1:
        return None
    multiply = tensor.mul_ if in_place else tensor.mul
    draw = Draw(function, (torch.ones_like(tensor), rate, True, in_place), {})
    return draw, lambda mask: multiply((mask != 0).to(tensor.dtype) / (1 - rate))


def _attention(given: dict[str, Any]) -> tuple[Draw, Callable[..., Any]] | None:
    """As PyTorch's unfused attention drops. A fused kernel's numbers are its own, and are not found."""
    query, key, rate = given["query"], given["key"], given.get("dropout_p", 0)
    if not 0 < rate < 1:
        return None

    def attend(mask: torch.Tensor) -> torch.Tensor:
        bias = given.get("attn_mask")
        if bias is not None and bias.dtype is torch.bool:
            bias = torch.zeros_like(bias, dtype=query.dtype).masked_fill(~bias, -torch.inf)
        arguments = {**given, "attn_mask": bias, "dropout_mask": mask != 0}
        result: torch.Tensor = torch.ops.aten._scaled_dot_product_attention_math(**arguments)[0]
        return result

    ones = torch.ones(*query.shape[:-1], key.shape[-2], dtype=torch.float32, device=query.device)
    return Draw(functional.dropout, (ones, rate), {}), attend
