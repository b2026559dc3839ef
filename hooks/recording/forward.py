"""Makes the forward record of one call. Every op of a model passes through here, so it is kept lean."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from threading import get_ident
from typing import TYPE_CHECKING, Any

from opscope.hooks.frameworks.interceptor import Op
from opscope.hooks.ops.record import FORWARD, Record, TensorEntry
from opscope.hooks.recording.backward import Backward
from opscope.hooks.recording.flatten import Found
from opscope.hooks.recording.mutation_check import Fingerprint
from opscope.hooks.recording.provenance import Origin
from opscope.hooks.recording.sink import LiveCall
from opscope.hooks.recording.tensor_reader import ReadCache

if TYPE_CHECKING:
    from opscope.hooks.recording.recorder import Recorder

_tensor_of = itemgetter(1)


def record_call(
    recorder: Recorder, op: Op, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    hidden, thread = recorder.hidden_threads, get_ident()
    hidden.add(thread)
    # A call that is filtered out counts too, so that names don't depend on the filters.
    counts = recorder.counts
    number = counts.get(op.name, 0)
    counts[op.name] = number + 1
    try:
        call = None
        if recorder.keeps_every_call or recorder.filters.keeps_call(op.name, recorder.modules.running[-1][0]):
            call = _Call()
            call.begin(recorder, op, number, function, args, kwargs)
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
        outputs = recorder.templates.outputs(result)
        if not outputs and op.kind == "builtin" and not _may_have_written(op, args, kwargs):
            counts[op.name] = number
        elif call:
            call.returned(outputs)
        return result
    finally:
        hidden.discard(thread)


class _Call:
    """One call, from before it runs. It has no constructor, since Python is slow to call one."""

    def begin(
        self,
        recorder: Recorder,
        op: Op,
        number: int,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        """Reads the inputs."""
        templates = recorder.templates
        found: Found = []
        positional = tuple(templates.of_all(args, found))
        named = dict(zip(kwargs, templates.of_all(kwargs.values(), found), strict=True)) if kwargs else {}
        inputs = [*map(_tensor_of, found)]
        self.recorder, self.op, self.found = recorder, op, found
        self.live = tuple.__new__(LiveCall, (function, args, kwargs, inputs, [], op.reference))
        self.ids = ids = {*map(id, inputs)}
        self.fingerprints: Sequence[Fingerprint] = ()
        self.before = None
        interceptor = self.interceptor = templates.leading(op.framework, found)
        path, module_type = recorder.modules.running[-1]
        file, line = recorder.source_lines.innermost(3)
        origins: list[Origin] = []
        entries: list[TensorEntry] = []
        moment: ReadCache = {}
        self.origins, self.moment = origins, moment
        with interceptor.unseen(), recorder.lock:
            self.described = described = (
                recorder.step_number, path, module_type, file, line, interceptor.framework,
                op.function, op.kind, positional, named, interceptor.precision(inputs),
            )  # fmt: skip
            record = self.record = Record(next(recorder.ids), op.name, number, FORWARD, *described, entries)
            record.recomputed = interceptor.in_backward()
            if len(ids) < len(inputs):
                record.repeats = _repeats(inputs)
            for owner, tensor in found:
                origin = recorder.origins.of(owner, tensor)
                origins.append(origin)
                if recorder.keeps_forward:
                    entries.append(recorder.read(owner, tensor, moment, origin.name, origin.ids))
            if (op.kind == "custom" or op.may_write) and recorder.keeps_forward:
                self.fingerprints = [Fingerprint.of(*each, recorder.sink.summaries) for each in found]
            if recorder.keeps_backward:
                may_write = op.kind != "builtin" or op.may_write or op.writes is not None
                self.before = interceptor.before_call(inputs, may_write)
            if recorder.sink_watches and recorder.keeps_forward:
                recorder.sink.before(record)

    def returned(self, outputs: Found) -> None:
        recorder, record, interceptor, op = self.recorder, self.record, self.interceptor, self.op
        keeps_forward = recorder.keeps_forward
        if recorder.sink_watches and keeps_forward:
            recorder.sink.after(record)
        moment = self.moment if op.views else {}
        origins: list[Origin] = []
        entries = record.outputs = []
        tensors = self.live.outputs
        name, ids = (record.name, (record.id,)) if keeps_forward else (None, ())
        with interceptor.unseen(), recorder.lock:
            written = self._written(outputs) if op.writes or self.fingerprints else None
            if written:
                for position in written:
                    recorder.origins.wrote(*self.found[position], Origin(name, ids))
                outputs = outputs or list(map(self.found.__getitem__, written))
            for owner, tensor in outputs:
                if id(tensor) in self.ids:  # Unless it was written to, it is still as its producer made it.
                    origin = recorder.origins.of(owner, tensor)
                else:
                    origin = recorder.origins.made(tensor, Origin(name, ids))
                origins.append(origin)
                tensors.append(tensor)
                if keeps_forward:
                    entries.append(recorder.read(owner, tensor, moment, origin.name, origin.ids))
            if self.before is not None:
                backward = Backward(recorder, interceptor, op, record, self.described, self.origins, origins)
                record.differentiable = interceptor.watch_backward(self.before, tensors, backward)
                if recorder.sink_releases and record.differentiable:
                    backward.tell_of_end()
            if keeps_forward:
                if written:
                    self._read_changes(written, moment)
                recorder.sink.add(record, self.live)

    def failed(self, error: BaseException) -> None:
        recorder = self.recorder
        if not recorder.keeps_forward:
            return
        with recorder.lock:
            recorder.sink.after(self.record)
            if not self.interceptor.is_control_flow(error):
                self.record.error = describe_error(error)
                recorder.sink.add(self.record, self.live)

    def _written(self, outputs: Found) -> list[int]:
        """The positions of the inputs that the call changed."""
        live = self.live
        written = set(map(id, self.op.writes(live.args, live.kwargs))) if self.op.writes else set()
        if self.fingerprints:
            # The device is waited for only where a write is likely, unless the sink waits anyway.
            waits, returned = self.recorder.sink.waits or not outputs, {*map(id, map(_tensor_of, outputs))}
            for (owner, tensor), before in zip(self.found, self.fingerprints, strict=True):
                if id(tensor) not in written and before.has_changed(
                    owner, tensor, waits or id(tensor) in returned
                ):
                    written.add(id(tensor))
        repeats = self.record.repeats
        return [at for at, tensor in enumerate(live.inputs) if id(tensor) in written and at not in repeats]

    def _read_changes(self, written: Sequence[int], moment: ReadCache) -> None:
        record = self.record
        returned = dict(zip(map(id, self.live.outputs), record.outputs, strict=True))
        changed = record.changed = {}
        name, ids = record.name, (record.id,)
        for position in written:
            owner, tensor = self.found[position]
            entry = returned.get(id(tensor)) or self.recorder.read(owner, tensor, moment, name, ids)
            entry.producer, entry.producer_ids = name, ids
            changed[position] = entry


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _may_have_written(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return op.may_write or (op.writes is not None and any(True for _ in op.writes(args, kwargs)))


def _repeats(inputs: list[Any]) -> dict[int, int]:
    first: dict[int, int] = {}
    earliest = [first.setdefault(id(tensor), position) for position, tensor in enumerate(inputs)]
    return {position: earlier for position, earlier in enumerate(earliest) if earlier != position}
