"""A graph with its inputs: runs it eagerly, cuts it, and compiles it again as the user did or otherwise."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from opscope.hooks.adapters.torch.compiled import draws, internals, script
from opscope.hooks.adapters.torch.compiled.cutting import Cut, Cutter, ops_in
from opscope.hooks.adapters.torch.compiled.eager import EagerRun, Signature, kept_state
from opscope.hooks.adapters.torch.compiled.graph import op_of, packed
from opscope.hooks.adapters.torch.compiled.inputs import differentiable, gradients, placed, tensors_in
from opscope.hooks.adapters.torch.compiled.recompiling import Compilation, How, compile_again, eager_lines
from opscope.hooks.adapters.torch.compiled.replay import Float64Replay
from opscope.hooks.adapters.torch.tensors import ADAPTER as TENSORS
from opscope.hooks.auditing.gaps import RANDOM_INSIDE
from opscope.hooks.frameworks.graphs import Execution, Node, Subgraph, Variant
from opscope.hooks.ops.arguments import fill
from opscope.hooks.ops.call import Array, OpCall, Results
from opscope.hooks.ops.op import Site
from opscope.hooks.ops.traits import NOT_UNIQUE, traits_of

_INDUCTOR_STAGES = ("aot_autograd", "decomposition", "partitioner")


class Context(NamedTuple):
    """What all the subgraphs of one call of a region share."""

    compilation: Compilation
    call: OpCall
    """Without its values."""
    devices: list[torch.device]
    """The accelerators that it uses."""
    grad_enabled: bool
    site_of: Callable[[fx.Node], Site]
    references: dict[str, Callable[..., Any]]


class TorchSubgraph(Subgraph):
    def __init__(self, cut: Cut, context: Context, weights: Sequence[Array | None] | None = None) -> None:
        """`weights` are the outputs' gradients. Without them, a backward pass starts from random ones."""
        self._cut, self._context, self._weights = cut, context, weights
        with self._as_called():
            self._eager = EagerRun(cut.module, context.devices)
            sources, args = self._arguments()
            self._signature = Signature.of(sources, tensors_in(self._eager.run(*args)))
        self._ops = ops_in(cut.module, self._eager.facts)
        self.nodes = [
            Node(op_of(node).name, context.site_of(node), self._kind_of(node)) for node in self._ops
        ]

    def cut(self, chosen: Sequence[int], apart: bool = False) -> Subgraph:
        nodes = [self._ops[index] for index in chosen]
        with self._as_called():
            cutter = Cutter(self._cut.module, self._context.devices, self._eager.facts, nodes, apart)
            cut = cutter.cut(self._arguments()[1])
        is_whole = len(nodes) == len(self._ops) and not apart
        return TorchSubgraph(cut, self._context, self._weights if is_whole else None)

    def node_of(self, is_output: bool, position: int) -> int:
        graph, facts = self._cut.module.graph, self._eager.facts
        if is_output:
            outputs: Any = graph.output_node().args[0]
            node = outputs[position]
            return self._ops.index(node if node in self._ops else node.args[0])
        inputs = [node for node in graph.find_nodes(op="placeholder") if facts[node.name].dtypes]
        return self._ops.index(next(iter(inputs[position].users)))

    def run(self, backward: bool, variant: Variant | None = None) -> list[Execution]:
        context, cut = self._context, self._cut
        how: How = variant.how if variant and variant.how else How()
        with self._as_called(), compile_again(cut.module, context.compilation, how) as (compiled, kernels):
            if earlier := script.earlier_template(cut, context.compilation):  # It may bake a number in.
                compiled(*self._arguments(earlier)[1])
            sources, args = self._arguments()
            torch.manual_seed(0)
            outputs = tensors_in(compiled(*args))
            got = Results(_arrays(outputs), dict(enumerate(map(TENSORS.to_numpy, sources))))
            mismatch = Signature.of(sources, outputs).difference(self._signature, self._eager.loose_aliases)
            weights = self._weights_for(outputs) if backward else []
            seeds = [None if each is None else TENSORS.from_numpy(each) for each in weights]
            found = gradients(outputs, seeds, sources) if backward else []
        with self._as_called():
            torch.manual_seed(0)
            numbers = drawn(self._eager, context.compilation, how)
        call = dataclasses.replace(
            context.call,
            template=(cut.template, {}),
            parameters=cut.parameters,
            inputs=cut.arrays,
            strides=[place.strides for place in cut.placements],
            requires_grad=[place.requires_grad for place in cut.placements],
            output_dtypes=[str(TENSORS.dtype_name(output.dtype)) for output in outputs],
            repeats={},
            grad_outputs=None,
            grad_strides=(),
        )
        changed = {n: after for n, after in got.changed.items() if after.tobytes() != cut.arrays[n].tobytes()}
        forward = execution_of(cut, self._eager, context, call, Results(got.outputs, changed), numbers)
        executions = [forward._replace(mismatch=mismatch, kernels=kernels)]
        if any(each is not None for each in found):
            call, got = dataclasses.replace(call, grad_outputs=weights), Results(_arrays(found))
            executions.append(
                execution_of(cut, self._eager, context, call, got, numbers)._replace(kernels=kernels)
            )
        return executions

    def stages(self) -> Iterator[Variant]:
        backend = self._context.compilation.backend
        if self._context.compilation.cached:  # It was right without them.
            yield Variant("cache", None)
            return
        yield Variant("", How(stage="dynamo"))
        if backend.function == "inductor":
            yield from (Variant(stage, How(stage=stage)) for stage in _INDUCTOR_STAGES)
            yield Variant("inductor", None)
        elif backend.function == "aot_eager":  # It has a partitioner, and no decompositions.
            yield from (Variant("aot_autograd", How(stage="aot_autograd")), Variant("partitioner", None))
        else:
            yield from (Variant("aot_autograd", How(stage="aot_autograd")), Variant("", None))

    def remedies(self, stage: str | None) -> Iterator[Variant]:
        compilation = self._context.compilation
        if compilation.dynamic and stage != "cache":
            yield Variant("torch.compile(..., dynamic=False)", How(static=True))
        if compilation.backend.options:
            yield Variant("torch.compile(...) without its mode and options", How(plain=True))
        for name, value, stages in internals.REMEDIES:
            with contextlib.suppress(AttributeError):
                if stage in stages and compilation.settings.get(name, internals.setting(name)) != value:
                    yield Variant(f"{name} = {value!r}", How(settings={name: value}))
        for name in ("aot_eager", "eager"):
            if name != compilation.backend.name:
                yield Variant(f'torch.compile(..., backend="{name}")', How(backend=name))

    def uncompiled(self, sites: Sequence[Site]) -> Variant:
        lines = sorted({site.line for site in sites})
        places = {(site.file, site.line) for site in sites}
        nodes = {node.name for node in self._ops if self._context.site_of(node)[:2] in places}
        words = f"line {lines[0]}" if len(lines) == 1 else f"lines {', '.join(map(str, lines))}"
        return Variant(
            f"torch.compiler.disable on {words}", How(rewrite=functools.partial(eager_lines, nodes))
        )

    def source(self, mismatch: bool) -> str:
        return script.source_of(self._cut, self._context.compilation, self._context.grad_enabled, mismatch)

    def _arguments(self, template: Sequence[Any] = ()) -> tuple[list[torch.Tensor], Any]:
        """New inputs: those to take gradients of, and the arguments that hold them."""
        sources = placed(self._cut.arrays, self._cut.placements)
        handed = differentiable(sources, self._cut.placements)
        return sources, fill(template or self._cut.template, handed, lambda constant: constant)

    def _weights_for(self, outputs: list[torch.Tensor]) -> list[Array | None]:
        if self._weights is not None and len(self._weights) == len(outputs):
            return list(self._weights)
        generator = torch.Generator().manual_seed(0)
        return _arrays(
            [
                torch.randn(out.shape, generator=generator).to(out.dtype) if out.requires_grad else None
                for out in outputs
            ]
        )

    def _kind_of(self, node: fx.Node) -> Any:
        facts = self._eager.facts
        own = facts[node.name]
        if (
            own.draws
            or (traits_of(own.op).moves and not traits_of(own.op).casts)
            or (own.aliases and not own.writes)
        ):
            return None

        def described(source: fx.Node) -> Any:
            return facts[source.name].dtypes, tuple(map(len, facts[source.name].shapes))

        return str(node.target), repr(fx.map_arg((node.args, node.kwargs), described)), own.dtypes

    @contextlib.contextmanager
    def _as_called(self) -> Iterator[None]:
        with as_called(self._context):
            yield


@contextlib.contextmanager
def as_called(context: Context) -> Iterator[None]:
    """The modes in which the region was called, and nothing else of the state of whatever is running now."""
    lowered, kind = context.call.precision.get("autocast"), context.call.device
    with contextlib.ExitStack() as stack:
        stack.enter_context(internals.outside_modes())
        stack.enter_context(kept_state(context.devices))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(context.grad_enabled))
        if torch.amp.is_autocast_available(kind):
            stack.enter_context(
                torch.autocast(kind, TENSORS.dtype_of(lowered) if lowered else None, bool(lowered))
            )
        yield


def drawn(eager: EagerRun, compilation: Compilation, how: How) -> list[Array]:
    """The random numbers that the compiled graph takes from the present random state."""
    if not eager.draws:
        return []
    module, inputs = draws.graph_of(eager.draws)
    with compile_again(module, compilation, how._replace(static=True, rewrite=None), reuse=True) as (
        compiled,
        _,
    ):
        return [TENSORS.to_numpy(numbers) for numbers in compiled(*(each.clone() for each in inputs))]


def execution_of(
    cut: Cut,
    eager: EagerRun,
    context: Context,
    call: OpCall,
    got: Results,
    numbers: list[Array],
    written: Sequence[int] = (),
) -> Execution:
    """Adds to `got` the inputs that eager execution changes and the compiled code did not."""
    facts = eager.facts
    if not call.backward:
        got = Results(got.outputs, {**{n: call.inputs[n] for n in eager.changed_inputs}, **got.changed})
        call = dataclasses.replace(call, changes=tuple(got.changed))
    nodes = [
        node for part in cut.module.modules() if isinstance(part, fx.GraphModule) for node in part.graph.nodes
    ]
    homes = {(getattr(node.target, "__module__", None) or "torch").partition(".")[0] for node in nodes}
    has_user_code = bool(context.references) or not homes <= {"torch", "_operator", "builtins", "math"}
    replay = Float64Replay(
        packed(cut.module),
        facts,
        cut.placements,
        context.references,
        written,
        context.grad_enabled,
        has_user_code,
    )
    doubt = RANDOM_INSIDE if len(numbers) > 1 else ""
    if any(traits_of(each.op).loose for each in facts.values()) and call.device != "cpu":
        doubt = NOT_UNIQUE
    return Execution(dataclasses.replace(call, inputs=[*call.inputs, *numbers]), got, replay, doubt=doubt)


def _arrays(tensors: Sequence[torch.Tensor | None]) -> list[Array | None]:
    return [None if each is None else TENSORS.to_numpy(each.to_dense()).copy() for each in tensors]
