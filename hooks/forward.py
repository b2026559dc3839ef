"""Makes the forward record of one call. Every op of a model passes through here, so it is kept lean."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from threading import get_ident
from typing import TYPE_CHECKING, Any

from opscope.hooks.adapters.interceptor import Op
from opscope.hooks.backward import Backward
from opscope.hooks.origins import Origin
from opscope.hooks.record import BACKWARD, FORWARD, Entry, Record
from opscope.hooks.sink import LiveCall
from opscope.hooks.templates import Found

if TYPE_CHECKING:
    from opscope.hooks.recorder import Recorder


def record_call(
    recorder: Recorder, op: Op, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    hidden, thread = recorder.hidden_threads, get_ident()
    hidden.add(thread)
    counts = recorder.counts
    number = counts.get(op.name, 0)
    counts[op.name] = number + 1
    try:
        # A call that is filtered out still counts, so that names don't depend on the filters.
        kept = recorder.filters.keeps_call(op.name, recorder.modules.running[-1].path)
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

    __slots__ = ("before", "found", "interceptor", "live", "op", "origins", "prints", "record", "recorder")

    def __init__(
        self,
        recorder: Recorder,
        op: Op,
        number: int,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self.recorder, self.op = recorder, op
        templates = recorder.templates
        found: Found = []
        positional = tuple(templates.of_all(args, found))
        named = dict(zip(kwargs, templates.of_all(kwargs.values(), found), strict=True)) if kwargs else {}
        inputs = [tensor for _, tensor in found]
        self.found = found
        self.live = LiveCall(function, args, kwargs, inputs, [], op.reference)
        interceptor = self.interceptor = templates.leading(op.framework, found)
        path, module_type = recorder.modules.running[-1]
        file, line = recorder.source_lines.innermost(3)
        with interceptor.unseen():
            record = self.record = Record(
                *(next(recorder.ids), op.name, number, FORWARD, recorder.step_number, path, module_type),
                *(file, line, interceptor.framework, op.function, op.kind, positional, named),
                interceptor.precision(inputs),
            )
            record.recomputed = interceptor.in_backward()
            if len(inputs) > 1 and len(set(map(id, inputs))) < len(inputs):
                record.repeats = _repeats(inputs)
            self._read_inputs()
            self.before = None
            if recorder.filters.keeps_phase(BACKWARD):
                self.before = interceptor.before_call(
                    inputs, op.kind != "builtin" or op.may_write or bool(op.writes)
                )
        if recorder.sink_watches and recorder.filters.keeps_phase(FORWARD):
            recorder.sink.before(record)

    def _read_inputs(self) -> None:
        recorder, found = self.recorder, self.found
        self.origins = [recorder.origins.of(*each) for each in found]
        self.prints: list[Hashable] = []
        if not recorder.filters.keeps_phase(FORWARD):
            return
        with recorder.lock:
            entries = self.record.inputs = [recorder.reader.read(*each) for each in found]
        for origin, entry in zip(self.origins, entries, strict=True):
            entry.producer, entry.producer_ids = origin.name, origin.ids
        if self.op.kind == "custom" or self.op.may_write:
            self.prints = [recorder.reader.fingerprint(*each) for each in found]

    def returned(self, outputs: Found) -> None:
        recorder, record, interceptor = self.recorder, self.record, self.interceptor
        wanted = recorder.filters.keeps_phase(FORWARD)
        if wanted and recorder.sink_watches:
            recorder.sink.after(record)
        with interceptor.unseen(), recorder.lock:
            written = self._written() if self.op.writes or self.prints else []
            if not outputs:
                outputs = [self.found[index] for index in written]
            tensors = self.live.outputs
            tensors += [tensor for _, tensor in outputs]
            origins = self._give_origins(outputs, written, wanted)
            if self.before is not None:
                backward = Backward(recorder, interceptor, self.op, record, self.origins, origins)
                record.differentiable = interceptor.watch_backward(self.before, tensors, backward)
                backward.awaited = record.differentiable
            if wanted:
                self._read_outputs(outputs, origins, written)
                recorder.sink.add(record, self.live)

    def failed(self, error: BaseException) -> None:
        recorder = self.recorder
        if recorder.sink_watches and recorder.filters.keeps_phase(FORWARD):
            recorder.sink.after(self.record)
        if not self.interceptor.is_control_flow(error) and recorder.filters.keeps_phase(FORWARD):
            self.record.error = describe_error(error)
            with recorder.lock:
                recorder.sink.add(self.record, self.live)

    def _written(self) -> list[int]:
        """The positions of the inputs that the call changed."""
        live, fingerprint = self.live, self.recorder.reader.fingerprint
        declared = set(map(id, self.op.writes(live.args, live.kwargs))) if self.op.writes else ()
        return [
            index
            for index, (interceptor, tensor) in enumerate(self.found)
            if index not in self.record.repeats
            and (
                id(tensor) in declared
                or (self.prints and fingerprint(interceptor, tensor) != self.prints[index])
            )
        ]

    def _give_origins(self, outputs: Found, written: list[int], recorded: bool) -> list[Origin]:
        known, record = self.recorder.origins, self.record
        name, ids = (record.name, (record.id,)) if recorded else (None, ())
        for index in written:
            known.wrote(*self.found[index], Origin(name, ids))
        inputs = set(map(id, self.live.inputs))
        origins = []
        for interceptor, tensor in outputs:
            if id(tensor) in inputs:  # Unless it was written to, it is still as its producer made it.
                origins.append(known.of(interceptor, tensor))
            else:
                origins.append(Origin(name, ids))
                known.made(tensor, origins[-1])
        return origins

    def _read_outputs(self, outputs: Found, origins: list[Origin], written: list[int]) -> None:
        record, read = self.record, self.recorder.reader.read
        entries = record.outputs = [read(*each) for each in outputs]
        for origin, entry in zip(origins, entries, strict=True):
            entry.producer, entry.producer_ids = origin.name, origin.ids
        if written:
            returned = dict(zip(map(id, self.live.outputs), entries, strict=True))
            changed: dict[int, Entry] = {}
            for index in written:
                interceptor, tensor = self.found[index]
                changed[index] = entry = returned.get(id(tensor)) or read(interceptor, tensor)
                entry.producer, entry.producer_ids = record.name, (record.id,)
            record.changed = changed


def _may_have_written(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return op.may_write or (op.writes is not None and any(True for _ in op.writes(args, kwargs)))


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _repeats(inputs: list[Any]) -> dict[int, int]:
    first: dict[int, int] = {}
    earliest = [first.setdefault(id(tensor), index) for index, tensor in enumerate(inputs)]
    return {index: earlier for index, earlier in enumerate(earliest) if earlier != index}
