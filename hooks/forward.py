"""Makes the forward record of one call. Every op of a model passes through here, so it is kept lean."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from threading import get_ident
from typing import TYPE_CHECKING, Any

from opscope.hooks.adapters.interceptor import Interceptor, Op
from opscope.hooks.backward import Backward
from opscope.hooks.origins import Origin
from opscope.hooks.reader import Fingerprint, Moment
from opscope.hooks.record import FORWARD, Entry, Record
from opscope.hooks.sink import LiveCall
from opscope.hooks.templates import Found

if TYPE_CHECKING:
    from opscope.hooks.recorder import Recorder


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
        kept = recorder.keeps_every_call or recorder.filters.keeps_call(
            op.name, recorder.modules.running[-1][0]
        )
        call = _Call(recorder, op, number, function, args, kwargs) if kept else None
        if op.shows_inside:
            hidden.discard(thread)
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            hidden.add(thread)
            if call:
                call.failed(error)
            raise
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
    """A call whose inputs have been read, and which is about to run."""

    fingerprints: Sequence[Fingerprint] = ()
    before: Any = None

    def __init__(
        self,
        recorder: Recorder,
        op: Op,
        number: int,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        templates = recorder.templates
        found: Found = []
        positional = tuple(templates.of_all(args, found))
        named = dict(zip(kwargs, templates.of_all(kwargs.values(), found), strict=True)) if kwargs else {}
        inputs = [tensor for _, tensor in found]
        self.recorder, self.op, self.found = recorder, op, found
        self.live = tuple.__new__(LiveCall, (function, args, kwargs, inputs, [], op.reference))
        interceptor = self.interceptor = templates.leading(op.framework, found)
        path, module_type = recorder.modules.running[-1]
        file, line = recorder.source_lines.innermost(3)
        with interceptor.unseen(), recorder.lock:
            record = self.record = Record(
                next(recorder.ids), op.name, number, FORWARD, recorder.step_number, path, module_type,
                file, line, interceptor.framework, op.function, op.kind,
                positional, named, interceptor.precision(inputs),
            )  # fmt: skip
            record.recomputed = interceptor.in_backward()
            if len(inputs) > 1 and len(set(map(id, inputs))) < len(inputs):
                record.repeats = _repeats(inputs)
            self._read_inputs()
            if recorder.keeps_backward:
                may_write = op.kind != "builtin" or op.may_write or op.writes is not None
                self.before = interceptor.before_call(inputs, may_write)
            if recorder.sink_watches and recorder.keeps_forward:
                recorder.sink.before(record)

    def _read_inputs(self) -> None:
        recorder = self.recorder
        origins: list[Origin] = []
        entries: list[Entry] = []
        moment: Moment = {}
        self.origins, self.record.inputs, self.moment = origins, entries, moment
        for interceptor, tensor in self.found:
            origin = recorder.origins.of(interceptor, tensor)
            origins.append(origin)
            if recorder.keeps_forward:
                entry = recorder.reader.read(interceptor, tensor, moment)
                entry.producer, entry.producer_ids = origin.name, origin.ids
                entries.append(entry)
        if (self.op.kind == "custom" or self.op.may_write) and recorder.keeps_forward:
            self.fingerprints = [recorder.reader.fingerprint(*each) for each in self.found]

    def returned(self, outputs: Found) -> None:
        recorder, record, interceptor = self.recorder, self.record, self.interceptor
        if recorder.sink_watches and recorder.keeps_forward:
            recorder.sink.after(record)
        with interceptor.unseen(), recorder.lock:
            name, ids = (record.name, (record.id,)) if recorder.keeps_forward else (None, ())
            written = self._written(outputs) if self.op.writes or self.fingerprints else ()
            for position in written:
                recorder.origins.wrote(*self.found[position], Origin(name, ids))
            origins = self._read_outputs(outputs or [self.found[position] for position in written], name, ids)
            if self.before is not None:
                backward = Backward(recorder, interceptor, self.op, record, self.origins, origins)
                record.differentiable = interceptor.watch_backward(self.before, self.live.outputs, backward)
                backward.awaited = record.differentiable
            if recorder.keeps_forward:
                if written:
                    self._read_changes(written)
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
        live, reader, before = self.live, self.recorder.reader, self.fingerprints
        declared = set(map(id, self.op.writes(live.args, live.kwargs))) if self.op.writes else ()
        returned = {id(tensor) for _, tensor in outputs}

        def has_changed(position: int, interceptor: Interceptor, tensor: Any) -> bool:
            is_likely = not outputs or id(tensor) in returned
            return bool(before) and reader.has_changed(interceptor, tensor, before[position], is_likely)

        return [
            position
            for position, (interceptor, tensor) in enumerate(self.found)
            if position not in self.record.repeats
            and (id(tensor) in declared or has_changed(position, interceptor, tensor))
        ]

    def _read_outputs(self, outputs: Found, name: str | None, ids: tuple[int, ...]) -> list[Origin]:
        recorder = self.recorder
        inputs = set(map(id, self.live.inputs))
        origins: list[Origin] = []
        entries = self.record.outputs = []
        if not self.op.views:
            self.moment = {}
        for interceptor, tensor in outputs:
            if id(tensor) in inputs:  # Unless it was written to, it is still as its producer made it.
                origin = recorder.origins.of(interceptor, tensor)
            else:
                origin = recorder.origins.made(tensor, Origin(name, ids))
            origins.append(origin)
            self.live.outputs.append(tensor)
            if recorder.keeps_forward:
                entry = recorder.reader.read(interceptor, tensor, self.moment)
                entry.producer, entry.producer_ids = origin.name, origin.ids
                entries.append(entry)
        return origins

    def _read_changes(self, written: Sequence[int]) -> None:
        record = self.record
        returned = dict(zip(map(id, self.live.outputs), record.outputs, strict=True))
        changed = record.changed = {}
        for position in written:
            interceptor, tensor = self.found[position]
            entry = changed[position] = returned.get(id(tensor)) or self.recorder.reader.read(
                interceptor, tensor, self.moment
            )
            entry.producer, entry.producer_ids = record.name, (record.id,)


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _may_have_written(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return op.may_write or (op.writes is not None and any(True for _ in op.writes(args, kwargs)))


def _repeats(inputs: list[Any]) -> dict[int, int]:
    first: dict[int, int] = {}
    earliest = [first.setdefault(id(tensor), position) for position, tensor in enumerate(inputs)]
    return {position: earlier for position, earlier in enumerate(earliest) if earlier != position}
