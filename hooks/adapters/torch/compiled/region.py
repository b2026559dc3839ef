"""A compiled graph as one op. It stands where Dynamo's code calls the graph, and calls the very same code."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import fx

from opscope.hooks.adapters.torch.compiled import internals, stale_graph
from opscope.hooks.adapters.torch.compiled.cutting import Cut
from opscope.hooks.adapters.torch.compiled.eager import (
    EagerRun,
    Signature,
    random_state,
    set_random_state,
)
from opscope.hooks.adapters.torch.compiled.graph import CALLS, higher_order_name, inlined, op_of
from opscope.hooks.adapters.torch.compiled.inputs import (
    differentiable,
    gradients,
    placed,
    placements_of,
    tensors_in,
)
from opscope.hooks.adapters.torch.compiled.recompiling import Compilation, How
from opscope.hooks.adapters.torch.compiled.subgraph import (
    Context,
    TorchSubgraph,
    as_called,
    drawn,
    execution_of,
)
from opscope.hooks.adapters.torch.tensors import ADAPTER as TENSORS
from opscope.hooks.auditing.gaps import COLLECTIVE, NOT_EAGER, UNREADABLE
from opscope.hooks.frameworks.graphs import Execution, Node, RegionCall, Stale, Subgraph
from opscope.hooks.frameworks.replayer import OPAQUE, NoReference
from opscope.hooks.ops.call import Array, OpCall, Results
from opscope.hooks.ops.op import COMPILED, Op, Site
from opscope.hooks.recording.recorder import Interceptor, Recorder

_ROOT = re.compile(r"([LG])\['(\w+)'\]((?:\[\d+\])*)\.?(.*)")
_STOCK_TYPES = (torch.Tensor, torch.nn.Parameter)


class Region:
    def __init__(
        self, graph: fx.GraphModule, held: list[torch.Tensor], backend: internals.Backend, has_run: bool
    ) -> None:
        """`graph` takes the tensors `held` after the arguments that Dynamo's code passes."""
        self._times_called = int(has_run)
        self.graph, self.held, self.plain = graph, held, inlined(graph)
        self.calls = [node for node in self.plain.graph.nodes if node.op in CALLS]
        self.names = [op_of(node).name for node in self.calls]
        self._backend = backend
        self.compilation: Compilation | None = None
        function = backend.function
        name = "torch.compile" if isinstance(function, str) else f"{function.__module__}.{backend.name}"
        self._op = Op(COMPILED, name, "torch", COMPILED, may_write=True)

    def record(
        self,
        recorder: Recorder,
        interceptor: Interceptor,
        code: Callable[..., Any],
        args: Sequence[Any],
        caller: FrameType,
    ) -> Any:
        """Calls `code`, which the backend made of the graph. `caller` is the compiled function's frame."""
        inputs = (*args, *self.held)
        self.compilation = self.compilation or self._as_compiled(inputs)
        site_of = _Sites(recorder, interceptor, caller)
        kept = map(recorder.filters.keeps_call, self.names, (site_of(node).module for node in self.calls))
        if not (recorder.filters.keeps_call(COMPILED, site_of.own.module) or any(kept)):
            return code(*args)
        call = TorchRegionCall(self, recorder, interceptor, site_of, lambda: code(*args))
        self._times_called += 1
        is_due = self._times_called > 1 and stale_graph.is_due(self._times_called, len(self.calls))
        # Dynamo traces through the program's function modes, and a second trace is made without any.
        call.reuse = _Reuse(caller, inputs) if is_due and not internals.has_function_modes() else None
        try:
            with recorder.node(site_of.own):
                result, _ = recorder.record(self._op, call, inputs, {})
        finally:
            call.reuse = None
        call.link(inputs, result)
        return result

    def _as_compiled(self, inputs: Sequence[Any]) -> Compilation:
        dynamic = False
        for module in {self.graph, self.plain}:
            for node, given in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
                node.meta["earlier"] = float(given) if node.meta["is_float"] else None
                dynamic |= node.meta["is_float"] or isinstance(given, int)
        return Compilation(self._backend, internals.changed_settings(), dynamic)


class _Reuse(NamedTuple):
    """A call of a graph that was traced for an earlier one, while that call lasts."""

    caller: FrameType
    inputs: Sequence[Any]


class _Sites:
    """Where each node lies. One graph may serve many modules, so their paths are found anew for each call."""

    def __init__(self, recorder: Recorder, interceptor: Interceptor, caller: FrameType) -> None:
        self._scopes = {"L": caller.f_locals, "G": caller.f_globals}
        self._place_of = functools.partial(recorder.modules.place_of, interceptor.submodules)
        self._outer = recorder.modules.running[-1]
        owner = caller.f_locals.get("self")
        place = self._place_of(owner) if isinstance(owner, torch.nn.Module) else self._outer
        self.own = Site("", 0, *place)
        self._paths = {"": self.own.module}

    def __call__(self, node: fx.Node) -> Site:
        traced: Site = node.meta["site"]
        if traced.module not in self._paths:
            self._paths[traced.module] = self._path_of(traced.module)
        return Site(
            traced.file, traced.line, self._paths[traced.module], traced.module_type or self.own.module_type
        )

    def resolve(self, nodes: Sequence[fx.Node]) -> None:
        """Lets go of the caller's variables, after which only `nodes` can be asked for."""
        for node in nodes:
            self(node)
        self._scopes = {"L": {}, "G": {}}

    def _path_of(self, source: str) -> str:
        if not (match := _ROOT.fullmatch(source)):
            return self.own.module
        scope, name, indices, rest = match.groups()
        root = self._scopes[scope].get(name)
        with contextlib.suppress(LookupError, TypeError):
            for index in re.findall(r"\d+", indices):
                root = root[int(index)]  # type: ignore[index]
        start = self._place_of(root).path if isinstance(root, torch.nn.Module) else self._outer.path
        parts = re.sub(r"\._modules\['(\w+)'\]|\[(\d+)\]", r".\1\2", f".{rest}").split(".")
        return ".".join(part for part in (start, *parts) if part and part != "_orig_mod")


class TorchRegionCall(RegionCall):
    cache_remedy = "TORCHINDUCTOR_FORCE_DISABLE_CACHES=1"

    def __init__(
        self,
        region: Region,
        recorder: Recorder,
        interceptor: Interceptor,
        sites: _Sites,
        run: Callable[[], Any],
    ) -> None:
        self._region, self._recorder, self._sites, self._run = region, recorder, sites, run
        self._reader = interceptor.reader
        self.references = {}
        self.reuse: _Reuse | None = None
        self._problem: NoReference | None = None
        self._twin_inputs: list[torch.Tensor] = []
        self._twin_outputs: list[torch.Tensor] = []
        self._numbers: list[Array] | None = None

    @property
    def key(self) -> Hashable:
        return self._region

    @property
    def is_coarse(self) -> bool:
        dtypes = {dtype for facts in self._eager.facts.values() for dtype in facts.dtypes}
        return any(dtype.is_floating_point and dtype.itemsize < 4 for dtype in dtypes)

    def __call__(self, *inputs: Any) -> tuple[Any, list[torch.Tensor]]:
        """Gives the graph's result, and the inputs whose history it changed by writing to them."""
        run, tensors, audits = self._run, tensors_in(inputs), self._recorder.sink.opens_regions
        del self._run  # It holds the inputs.
        if audits:
            self._try_twin(inputs, tensors)
        histories = [each.grad_fn for each in tensors]
        result = run()
        self._outputs = len(tensors_in(result))
        self._written = [n for n, each in enumerate(tensors) if each.grad_fn is not histories[n]]
        if audits and not self._problem:
            signature = Signature.of(tensors, tensors_in(result))
            self._mismatch = signature.difference(self._signature, self._eager.loose_aliases)
        return result, [tensors[n] for n in self._written]

    def link(self, inputs: Sequence[Any], result: Any) -> None:
        """Lets the audit follow what it found in the twin's results into the ops that take the real ones."""
        if not self._recorder.sink.opens_regions or self._problem:
            return
        tensors, handed = tensors_in(inputs), self._handed
        changed = [(tensors[n], handed[n]) for n in self._eager.changed_inputs]
        for real, twin in (*zip(tensors_in(result), self._twin_outputs, strict=False), *changed):
            self._recorder.provenance.also_made(self._reader, real, twin)
        self._twin_outputs += [handed[n] for n in self._written]

    def _try_twin(self, inputs: Sequence[Any], tensors: list[torch.Tensor]) -> None:
        self._sites.resolve([*self._region.calls, *self._region.graph.graph.nodes])
        self._devices = sorted({each.device for each in tensors if not each.is_cpu}, key=str)
        self._grad_enabled, self._random_state = torch.is_grad_enabled(), random_state(self._devices)
        try:
            self._run_twin(inputs, tensors)
        except NoReference as problem:
            self._problem = problem
        except Exception as error:
            self._problem = NoReference(NOT_EAGER, f"{type(error).__name__}: {error}".partition("\n")[0])

    def execution(self, call: OpCall, got: Results) -> Execution:
        if self._problem:
            raise self._problem
        for node in self._region.calls:
            op = op_of(node)
            if "triton" in higher_order_name(node) or (
                op.kind == "custom"
                and isinstance(node.target, _OPERATORS)
                and op.function not in self.references
            ):
                raise NoReference(OPAQUE, f"it calls {op.name}")
        context = self._context(call)
        if self._numbers is None:
            with as_called(context):
                set_random_state(self._devices, self._random_state)
                self._numbers = drawn(self._eager, context.compilation, How())
            self._eager.draws.clear()
        if not call.backward:  # The record has changed inputs among its outputs.
            got = Results(got.outputs[: self._outputs], got.changed)
        cut = Cut(self._region.plain, call.template[0], call.inputs, self._placements)
        execution = execution_of(cut, self._eager, context, call, got, self._numbers, self._written)
        return execution if call.backward else execution._replace(mismatch=self._mismatch)

    def staleness(self, call: OpCall) -> Stale | None:
        if not self.reuse or self._problem:
            return None
        caller, inputs = self.reuse
        if placements_of(tensors_in(inputs)) != self._placements:  # The call has changed what was traced.
            return None
        with as_called(self._context(call)):
            found = stale_graph.difference(self._region.graph, inputs, call.inputs, caller, self._devices)
        if not found:
            return None
        node = Node(op_of(found.node).name, self._sites(found.node), None)
        return Stale(node, found.message, "torch.compiler.reset() before this call")

    def twin_backward(self, call: OpCall) -> None:
        if not self._problem and call.grad_outputs and len(call.grad_outputs) == len(self._twin_outputs):
            weights = [None if each is None else TENSORS.from_numpy(each) for each in call.grad_outputs]
            gradients(self._twin_outputs, weights, self._twin_inputs)

    def subgraphs(self, call: OpCall) -> Iterator[Subgraph]:
        region, context = self._region, self._context(call)
        forms = [(module, context) for module in dict.fromkeys((region.plain, region.graph))]
        if any(node.meta["is_float"] for node in region.plain.graph.nodes):
            cached = dataclasses.replace(context.compilation, cached=True, reused={})
            forms.append((region.plain, context._replace(compilation=cached)))
        for module, each in forms:
            cut = Cut(module, call.template[0], call.inputs, self._placements)
            yield TorchSubgraph(cut, each, call.grad_outputs)

    def _context(self, call: OpCall) -> Context:
        assert self._region.compilation
        hollow = dataclasses.replace(call, inputs=[], grad_outputs=None)
        return Context(
            self._region.compilation, hollow, self._devices, self._grad_enabled, self._sites, self.references
        )

    def _run_twin(self, inputs: Sequence[Any], tensors: list[torch.Tensor]) -> None:
        if any("c10d" in str(node.target) for node in self._region.calls):
            raise NoReference(COLLECTIVE)
        if not all(type(each) in _STOCK_TYPES and each.layout is torch.strided for each in tensors):
            raise NoReference(UNREADABLE)
        recorder = self._recorder
        self._placements = placements_of(tensors)
        with torch.no_grad():
            sources = placed([TENSORS.copy_to_numpy(each) for each in tensors], self._placements)
        self._handed = differentiable(sources, self._placements)
        for real, twin in zip(tensors, self._handed, strict=True):
            recorder.provenance.copied(self._reader, real, twin)
        copies = iter(self._handed)
        args = fx.node.map_aggregate(
            inputs, lambda each: next(copies) if isinstance(each, torch.Tensor) else each
        )
        self._eager = EagerRun(self._region.plain, self._devices)
        if any(map(internals.is_transform, self._region.calls)):
            recorder.note(
                "In a compiled region that uses torch.func, NaNs and precision loss are not followed."
            )
        else:
            self._eager.around = lambda node: recorder.node(self._sites(node))
        with recorder.stepped_aside(False), _saving_on_the_host(self._region):
            outputs = tensors_in(self._eager.run(*args))
        self._signature = Signature.of(self._handed, outputs)
        self._twin_inputs, self._twin_outputs = sources, outputs


_OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)


def _saving_on_the_host(region: Region) -> contextlib.AbstractContextManager[object]:
    """Spares the device's memory, and keeps the twin's tensors out of a checkpoint round the region."""
    if "_saved_tensors_hooks_disable" in region.names:  # As `torch.func` does, which allows no such hooks.
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: (tensor.detach().cpu(), tensor.device), lambda saved: saved[0].to(saved[1])
    )
