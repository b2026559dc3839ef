"""Runs a graph in float64: exactly, or with each node erring as a correct kernel may."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from opscope.hooks.adapters.torch.compiled import draws, internals
from opscope.hooks.adapters.torch.compiled.eager import Facts
from opscope.hooks.adapters.torch.compiled.graph import CALLS, function_of, higher_order_name, unpacked
from opscope.hooks.adapters.torch.compiled.inputs import (
    Placement,
    differentiable,
    gradients,
    placed,
    storage_of,
    tensors_in,
    wide_dtype,
)
from opscope.hooks.adapters.torch.compiled.node_errors import NodeErrors, round_to
from opscope.hooks.adapters.torch.tensors import ADAPTER as TENSORS
from opscope.hooks.auditing.gaps import RANDOM_INSIDE
from opscope.hooks.frameworks.graphs import GraphReplay
from opscope.hooks.frameworks.replayer import NoReference
from opscope.hooks.ops.arguments import fill
from opscope.hooks.ops.call import OpCall, Results
from opscope.hooks.ops.traits import UNINITIALISED, traits_of

_WIDER_METHODS = {"half": "double", "bfloat16": "double", "float": "double", "cuda": "cpu", "npu": "cpu"}
_OF_THEIR_DTYPE = ("nan_to_num", "nextafter", "frexp", "matrix_rank")


@dataclass
class Float64Replay(GraphReplay):
    graph: Any
    """As `graph.packed` gives it."""
    facts: Mapping[str, Facts]
    placements: Sequence[Placement]
    """The call's inputs are these, and then the graph's random numbers."""
    references: dict[str, Callable[..., Any]]
    written: Sequence[int]
    """The inputs whose gradients, as the call left them, follow those of the outputs."""
    grad_enabled: bool
    has_user_code: bool

    def run(self, call: OpCall, seed: int = 0) -> Results:
        return self._run(call, seed, as_stored=False)

    def run_as_stored(self, call: OpCall) -> Results:
        return self._run(call, 0, as_stored=True)

    @functools.cached_property
    def _module(self) -> fx.GraphModule:
        return unpacked(self.graph, self.references)

    def _run(self, call: OpCall, seed: int, as_stored: bool) -> Results:
        count = len(self.placements)
        sources = placed(call.inputs[:count], self.placements, wide=True)
        numbers = (_widened(TENSORS.from_numpy(array)) for array in call.inputs[count:])
        errors = NodeErrors(self.facts, call.precision, seed) if seed else None
        with _defaults():
            torch.set_grad_enabled(self.grad_enabled)
            tensors = differentiable(sources, self.placements) if call.backward else sources
            run = _WideRun(self._module, self.facts, numbers, errors, as_stored)
            outputs = tensors_in(run.run(*fill(call.template[0], tensors, _no_constant)))
            if call.grad_outputs is None:
                changed = {position: TENSORS.to_numpy(tensors[position]) for position in call.changes}
                return Results([TENSORS.to_numpy(output) for output in outputs], changed)
            weights = [None if each is None else TENSORS.from_numpy(each) for each in call.grad_outputs]
            found = gradients([*outputs, *(tensors[n] for n in self.written)], weights, sources)
        return Results([None if each is None else TENSORS.to_numpy(each.to_dense()) for each in found])


@contextlib.contextmanager
def _defaults() -> Iterator[None]:
    before = torch.get_rng_state()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.enable_grad(), internals.leaving_transforms():
            yield
    finally:
        torch.set_default_dtype(torch.float32)
    if not torch.equal(before, torch.get_rng_state()):
        raise NoReference(RANDOM_INSIDE, "its random numbers come from an op that cannot be fed with them")


def _no_constant(constant: Any) -> Any:
    raise ValueError(f"a graph takes no {constant} as an input")


class _WideRun(fx.Interpreter):
    def __init__(
        self,
        module: fx.GraphModule,
        facts: Mapping[str, Facts],
        numbers: Iterator[torch.Tensor],
        errors: NodeErrors | None,
        as_stored: bool,
    ) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._facts, self._numbers, self._errors, self._as_stored = facts, numbers, errors, as_stored

    def run_node(self, n: fx.Node) -> Any:
        facts = self._facts[n.meta["name"]]
        if n.op == "get_attr":
            return _widened_body(super().run_node(n))
        if facts.op in ("_enter_autocast", "_exit_autocast"):  # The facts say what autocast chose.
            return None
        value = self._call(n, facts) if n.op in CALLS else super().run_node(n)
        if self._errors and n.op != "output":
            self._errors.watch_gradients(n, value)
        return value

    def _call(self, node: fx.Node, facts: Facts) -> Any:
        traits, errors = traits_of(facts.op), self._errors
        values = {
            source: errors.input(node, source, self.env[source]) if errors else self.env[source]
            for source in node.all_input_nodes
        }
        value = self._compute(node, facts, values)
        if not facts.aliases:  # A cast that was a copy is none in float64.
            taken = set(map(storage_of, tensors_in(list(values.values()))))
            value = _mapped(value, lambda tensor: tensor.clone() if storage_of(tensor) in taken else tensor)
        for tensor, dtype in self._made(node, facts, value):
            with internals.elements_of(tensor) as elements:
                if traits.skip == UNINITIALISED and not facts.aliases:
                    elements.fill_(float("nan") if errors and dtype.is_floating_point else bool(errors))
                elif self._as_stored or self._is_round_trip(node, facts):
                    round_to(dtype, elements)
                elif errors:
                    errors.result(node, elements, dtype)
        return value

    def _compute(self, node: fx.Node, facts: Facts, values: Mapping[fx.Node, Any]) -> Any:
        may_narrow = not (facts.writes or facts.draws) and (facts.op == "view" or not facts.aliases)
        as_stored = self._as_stored and traits_of(facts.op).pointwise and not facts.aliases
        if may_narrow and (as_stored or _is_of_its_dtype(node, facts)):
            with contextlib.suppress(RuntimeError):  # Autocast may have made its inputs' dtypes agree.
                return self._compute_narrow(node, values)
        args: Any = fx.map_arg(node.args, values.__getitem__)
        kwargs = fx.map_arg(node.kwargs, values.__getitem__)
        if higher_order_name(node) == "cond":
            return args[1 if args[0] else 2](*args[3])
        if higher_order_name(node) == "register_hook" and not args[0].requires_grad:  # A forward replay.
            return args[0]
        target, args, kwargs = _widened_call(node.target, args, kwargs)
        if isinstance(target, str):
            target, args = getattr(args[0], target), args[1:]
        try:
            with draws.feeding(self._numbers) if facts.draws else contextlib.nullcontext():
                return _mapped(target(*args, **kwargs), _widened)
        except RuntimeError:  # It may have no float64 kernel.
            if not may_narrow:
                raise
        return self._compute_narrow(node, values)

    def _compute_narrow(self, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
        """In the dtypes that the node really had."""

        def narrowed(source: fx.Node) -> Any:
            dtypes = iter(self._facts[source.meta["name"]].dtypes)
            return _mapped(values[source], lambda tensor: tensor.to(next(dtypes)))

        args, kwargs = fx.map_arg((node.args, node.kwargs), narrowed)
        torch.set_default_dtype(torch.float32)
        try:
            value = function_of(node)(*map(_on_host, args), **{k: _on_host(v) for k, v in kwargs.items()})
        finally:
            torch.set_default_dtype(torch.float64)
        return _mapped(value, _widened)

    def _made(self, node: fx.Node, facts: Facts, value: Any) -> Iterator[tuple[torch.Tensor, torch.dtype]]:
        """The tensors whose elements the node computed, each with the dtype that it really had."""
        if not facts.aliases:
            yield from zip(tensors_in(value), facts.dtypes, strict=False)
        for source in node.all_input_nodes:
            if source.meta["name"] in facts.writes:
                yield from zip(
                    tensors_in(self.env[source]), self._facts[source.meta["name"]].dtypes, strict=True
                )

    def _is_round_trip(self, node: fx.Node, facts: Facts) -> bool:
        """A cast that is only cast back is there for its rounding. A fused kernel may skip any other."""
        users = [self._facts[user.meta["name"]] for user in node.users]
        casts = [
            each for each in (facts, *users) if traits_of(each.op).casts and each.dtypes and not each.writes
        ]
        return len(casts) > max(len(users), 1) and all(
            user.dtypes[0].itemsize > facts.dtypes[0].itemsize for user in users
        )


def _is_of_its_dtype(node: fx.Node, facts: Facts) -> bool:
    """Whether its right answer depends on the dtype, or is one of several that the dtype chooses among."""
    given = *node.args, *node.kwargs.values()
    if facts.op == "view":
        return any(isinstance(each, torch.dtype) for each in given)
    if facts.op == "rms_norm":  # Its eps is the dtype's, unless one is given.
        return not any(isinstance(each, float) for each in given)
    return facts.op in _OF_THEIR_DTYPE or bool(traits_of(facts.op).loose)


def _mapped(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, tuple | list) and tensors_in(value):
        items = [_mapped(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    wide = wide_dtype(tensor.dtype)
    return tensor if tensor.dtype is wide else tensor.to(wide)  # Under `torch.func`, any op wraps its result.


def _on_host(value: Any) -> Any:
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _widened_call(target: Any, args: Any, kwargs: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """A call for the CPU and for float64."""

    def widen(value: Any) -> Any:
        return wide_dtype(value) if isinstance(value, torch.dtype) else _on_host(value)

    args, kwargs = tuple(map(widen, args)), {name: widen(value) for name, value in kwargs.items()}
    kwargs.pop("pin_memory", None)
    if kwargs.get("device") is not None:
        kwargs["device"] = "cpu"
    if target == "to" and len(args) > 1 and isinstance(args[1], str):
        args = args[0], "cpu", *args[2:]
    return _WIDER_METHODS.get(target, target) if isinstance(target, str) else target, args, kwargs


def _widened_body(body: Any) -> Any:
    """Rewrites the body of a higher-order op, such as an autograd function. The op counts as one node."""
    if isinstance(body, fx.GraphModule):
        for node in body.graph.nodes:
            if node.op in CALLS:
                node.target, node.args, node.kwargs = _widened_call(node.target, node.args, node.kwargs)
            elif node.op == "get_attr":
                _widened_body(operator.attrgetter(node.target)(body))
        body.recompile()
    return body
