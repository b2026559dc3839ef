"""Makes the forward record of one call. Every op of a model passes through here, so it is kept lean."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from threading import get_ident
from typing import Any, NamedTuple

from opscope.hooks.frameworks.caller import Caller
from opscope.hooks.frameworks.reader import TensorReader
from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.frameworks.runtime import Runtime
from opscope.hooks.ops.op import COMPILED, Op, Site
from opscope.hooks.ops.record import BACKWARD, FORWARD, CallDescription, Record, TensorEntry
from opscope.hooks.recording.autograd import Autograd
from opscope.hooks.recording.backward import Backward
from opscope.hooks.recording.emitter import Emitter
from opscope.hooks.recording.entries import ReadCache
from opscope.hooks.recording.filters import Filters
from opscope.hooks.recording.flatten import Flattener, Found
from opscope.hooks.recording.module_paths import ModulePaths
from opscope.hooks.recording.mutation_check import TensorState
from opscope.hooks.recording.provenance import Producer, Provenance
from opscope.hooks.recording.sink import LiveCall
from opscope.hooks.recording.source_line import SourceLines

_tensor_of = itemgetter(1)
_built_in_parameters: dict[str, tuple[str, ...]] = {}  # Reading them would be a tenth of a short capture.


class Framework(NamedTuple):
    """The parts of an adapter that every call needs."""

    reader: TensorReader
    runtime: Runtime
    autograd: Autograd


class ForwardRecorder:
    def __init__(self, emitter: Emitter, filters: Filters) -> None:
        self.emitter, self.filters = emitter, filters
        self.keeps_forward, self.keeps_backward = map(filters.keeps_phase, (FORWARD, BACKWARD))
        self._keeps_every_call = filters.ops is None and filters.modules is None
        self.step = 0
        self.counts: dict[str, int] = {}
        """Of each op's calls in this step."""
        self.frameworks: dict[str, Framework] = {}
        self.flattener = Flattener()
        self.modules = ModulePaths()
        self.provenance = Provenance()
        self.source_lines = SourceLines()
        self.parameters: dict[tuple[str, str], tuple[str, ...]] = {}
        """Those of each op that has run, by its name and its function's."""
        self.site: Site | None = None
        """Of the graph's node that is running."""
        self.generated: dict[str, Mapping[int, Site]] = {}
        """For each file of code that was generated from a graph, the site of each line's node."""

    def add_framework(self, framework: Framework) -> None:
        self.frameworks[framework.reader.framework] = framework
        self.flattener.add(framework.reader)

    def next_step(self) -> None:
        self.step += 1
        self.counts = {}

    def record(
        self, op: Op, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Calls `function`, and records the call unless the filters on ops and modules drop it."""
        hidden, thread = self.emitter.hidden_threads, get_ident()
        hidden.add(thread)
        # A call that is filtered out counts too, so that names don't depend on the filters.
        counts = self.counts
        number = counts.get(op.name, 0)
        counts[op.name] = number + 1
        try:
            call = None
            if self._keeps_every_call or self._keeps(op):
                call = _Call()
                call.begin(self, op, number, function, args, kwargs)
            if op.shows_inside:
                hidden.discard(thread)
            try:
                result = function(*args, **kwargs)
            except BaseException as error:
                hidden.add(thread)
                if call:
                    call.failed(error)
                raise
            if op.shows_inside:
                hidden.add(thread)
            outputs = self.flattener.outputs(result)
            if not outputs and op.kind == "builtin" and not _may_have_written(op, args, kwargs):
                counts[op.name] = number
            elif call:
                call.returned(outputs)
            return result
        finally:
            hidden.discard(thread)

    def site_now(self) -> Site:
        """Where the running call is, even if it is a graph's node. Asking the stack alone is quicker."""
        file, line = self.source_lines.innermost(1)
        running = Site(file, line, *self.modules.running[-1])
        if self.site:
            return self.site if self.site.file else self.site._replace(file=file, line=line)
        if (traced := self.generated.get(file, {}).get(line)) is None:
            return running
        path = ".".join(filter(None, (running.module, traced.module)))
        return Site(traced.file or file, traced.line or line, path, traced.module_type)

    def _keeps(self, op: Op) -> bool:
        """A region's adapter has asked the filters about its nodes."""
        module = self.site_now().module if self.site or self.generated else self.modules.running[-1].path
        return op.kind == COMPILED or self.filters.keeps_call(op.name, module)


class _Call:
    """One call, from before it runs. It avoids constructors of every kind: Python is slow to call them."""

    def begin(
        self,
        recorder: ForwardRecorder,
        op: Op,
        number: int,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        """Reads the inputs."""
        emitter, flatten = recorder.emitter, recorder.flattener.flatten
        found: Found = []
        positional = tuple(flatten(args, found))
        named = dict(zip(kwargs, flatten(kwargs.values(), found), strict=True)) if kwargs else {}
        inputs = [*map(_tensor_of, found)]
        self.recorder, self.op, self.found = recorder, op, found
        self.live = tuple.__new__(LiveCall, (function, args, kwargs, inputs, [], op.reference))
        self.ids = ids = {*map(id, inputs)}
        self.states: Sequence[TensorState] = ()
        self.before = None
        framework = op.framework or framework_of(found)
        reader, runtime, autograd = recorder.frameworks[framework]
        self.reader, self.autograd = reader, autograd
        if recorder.site or recorder.generated:
            file, line, module, module_type = recorder.site_now()
        else:
            module, module_type = recorder.modules.running[-1]
            file, line = recorder.source_lines.innermost(3)
        if (parameters := recorder.parameters.get((op.name, op.function))) is None:
            parameters = recorder.parameters[op.name, op.function] = _parameters(op, function, framework)
        producers: list[Producer] = []
        entries: list[TensorEntry] = []
        cache: ReadCache = {}
        self.producers, self.cache = producers, cache
        with reader.bypass(), emitter.lock:
            self.description = description = tuple.__new__(CallDescription, (
                recorder.step, module, module_type, file, line, framework,
                op.function, op.kind, positional, named, runtime.precision(inputs), parameters,
            ))  # fmt: skip
            record = self.record = Record(next(emitter.ids), op.name, number, FORWARD, *description, entries)
            record.recomputed, record.bypassed = autograd.in_backward(), op.bypassed
            if len(ids) < len(inputs):
                record.repeats = repeats_among(inputs)
            for owner, tensor in found:
                producer = recorder.provenance.of(owner, tensor)
                producers.append(producer)
                if recorder.keeps_forward:
                    entries.append(emitter.entries.read(owner, tensor, cache, producer.name, producer.ids))
            if (op.kind == "custom" or op.may_write) and recorder.keeps_forward:
                self.states = [TensorState.of(*each, emitter.sink.summaries) for each in found]
            if recorder.keeps_backward:
                may_write = op.kind != "builtin" or op.may_write or op.writes is not None
                self.before = autograd.before_call(inputs, may_write)
            if emitter.sink_watches and recorder.keeps_forward:
                emitter.sink.before(record)

    def returned(self, outputs: Found) -> None:
        recorder, record, op = self.recorder, self.record, self.op
        emitter, provenance, keeps_forward = recorder.emitter, recorder.provenance, recorder.keeps_forward
        if emitter.sink_watches and keeps_forward:
            emitter.sink.after(record)
        cache = self.cache if op.views else {}
        producers: list[Producer] = []
        entries = record.outputs = []
        tensors = self.live.outputs
        name, ids = (record.name, (record.id,)) if keeps_forward else (None, ())
        with self.reader.bypass(), emitter.lock:
            written = self._written(outputs) if op.writes or self.states else None
            if written:
                for position in written:
                    provenance.wrote(*self.found[position], Producer(name, ids))
                outputs = outputs or list(map(self.found.__getitem__, written))
            for owner, tensor in outputs:
                if id(tensor) in self.ids:  # Unless it was written to, it is still as its producer made it.
                    producer = provenance.of(owner, tensor)
                else:
                    provenance.made(tensor, producer := Producer(name, ids))
                producers.append(producer)
                tensors.append(tensor)
                if keeps_forward:
                    entries.append(emitter.entries.read(owner, tensor, cache, producer.name, producer.ids))
            if self.before is not None:
                backward = Backward(
                    emitter, self.reader, op, record, self.description, self.producers, producers
                )
                record.differentiable = self.autograd.watch_backward(self.before, tensors, backward)
                if emitter.sink_releases and record.differentiable:
                    backward.release_when_freed()
            if keeps_forward:
                if written:
                    self._read_changes(written, cache)
                emitter.sink.add(record, self.live)

    def failed(self, error: BaseException) -> None:
        emitter = self.recorder.emitter
        if not self.recorder.keeps_forward:
            return
        with emitter.lock:
            emitter.sink.after(self.record)
            if not isinstance(error, self.autograd.control_flow):
                self.record.error = describe_error(error)
                emitter.sink.add(self.record, self.live)

    def _written(self, outputs: Found) -> list[int]:
        """The positions of the inputs that the call changed."""
        live = self.live
        written = set(map(id, self.op.writes(live.args, live.kwargs))) if self.op.writes else set()
        if self.states:
            # The device is waited for only where a write is likely, unless the sink waits anyway.
            waits = self.recorder.emitter.sink.waits or not outputs
            returned = {*map(id, map(_tensor_of, outputs))}
            for (owner, tensor), before in zip(self.found, self.states, strict=True):
                if id(tensor) not in written and before.has_changed(
                    owner, tensor, waits or id(tensor) in returned
                ):
                    written.add(id(tensor))
        repeats = self.record.repeats
        return [at for at, tensor in enumerate(live.inputs) if id(tensor) in written and at not in repeats]

    def _read_changes(self, written: Sequence[int], cache: ReadCache) -> None:
        record, read = self.record, self.recorder.emitter.entries.read
        returned = dict(zip(map(id, self.live.outputs), record.outputs, strict=True))
        changed = record.changed = {}
        name, ids = record.name, (record.id,)
        for position in written:
            owner, tensor = self.found[position]
            entry = returned.get(id(tensor)) or read(owner, tensor, cache, name, ids)
            entry.producer, entry.producer_ids = name, ids
            changed[position] = entry


def framework_of(found: Found) -> str:
    """That of the tensors, where NumPy gives way to any other."""
    return next((reader.framework for reader, _ in found if reader.framework != "numpy"), "numpy")


def _parameters(op: Op, function: Callable[..., Any], framework: str) -> tuple[str, ...]:
    if op.kind == "custom":  # A user may define it again, with others.
        return adapter(framework, Caller).parameter_names(op.function, function)
    if op.kind == "builtin" and op.function not in _built_in_parameters:
        _built_in_parameters[op.function] = adapter(framework, Caller).parameter_names(op.function, function)
    return _built_in_parameters[op.function] if op.kind == "builtin" else ()


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _may_have_written(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return op.may_write or (op.writes is not None and any(True for _ in op.writes(args, kwargs)))


def repeats_among(inputs: list[Any]) -> dict[int, int]:
    first: dict[int, int] = {}
    earliest = [first.setdefault(id(tensor), position) for position, tensor in enumerate(inputs)]
    return {position: earlier for position, earlier in enumerate(earliest) if earlier != position}
