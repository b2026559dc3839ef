"""One record, its values and the judge's word on it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from opscope.hooks.auditing.accuracy.pair import paired
from opscope.hooks.auditing.diagnostics.nonfinite_origin import nonfinite_origin_in
from opscope.hooks.auditing.gaps import INPUTS_LOST, RAISED, RANDOM_INSIDE, UNREADABLE
from opscope.hooks.auditing.judgement import Fault, Judgement
from opscope.hooks.auditing.opinions.opinion import Opinion
from opscope.hooks.auditing.reference.process import REFERENCE
from opscope.hooks.auditing.results import Evidence, Finding, source_around
from opscope.hooks.auditing.saved_inputs import SavedInput, SavedInputs
from opscope.hooks.auditing.tracking.nonfinite import Taint
from opscope.hooks.frameworks.graphs import RegionCall
from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.frameworks.replayer import RANDOM, NoReference, Replayer
from opscope.hooks.ops.call import Array, OpCall, Results
from opscope.hooks.ops.record import FORWARD, Record, TensorEntry
from opscope.hooks.ops.traits import OUTSIDE_INPUTS, STORAGE_VIEW, UNINITIALISED, Traits

Ask = Callable[..., Judgement]
"""As `REFERENCE.judge`. It is given the call, its results, its reference and `traits`."""


@dataclass(slots=True)
class Twin:
    """What the eager twin of one call of a compiled region has shown."""

    references: dict[str, Callable[..., Any]] = field(default_factory=dict)
    """Those of its custom ops, each under its record's `function`."""
    wrong_op: int | None = None
    """The number of a finding on one of those ops."""
    forward_is_right: bool = False


@dataclass(slots=True)
class Forward:
    """What judging either phase needs to know of a forward call. It holds no values."""

    call: OpCall
    traits: Traits
    reference: Callable[..., Any] | None
    inputs: tuple[tuple[tuple[int, ...], str], ...]
    """The shape and dtype of each."""
    taint: Taint
    saved: list[SavedInput] = field(default_factory=list)
    region: RegionCall | None = None
    twin: Twin | None = None
    """Of that region, or the one that this call is part of."""
    opinion: Opinion | None = None
    """What judges it in place of a replay."""
    used: bool = False
    """Whether it has had a backward pass."""
    function: Callable[..., Any] | None = None
    """A custom op's own, if its findings are to be explained."""
    kind: Hashable = None
    """In a quick audit, what it shares with its repeats."""


def call_of(record: Record) -> OpCall:
    """A forward record's call, still without its inputs."""
    return OpCall(
        record.framework,
        record.op,
        record.function,
        (record.args, dict(record.kwargs)),
        inputs=[],
        requires_grad=[entry.requires_grad for entry in record.inputs],
        output_dtypes=[entry.dtype for entry in record.outputs],
        precision=dict(record.precision),
        changes=tuple(record.changed),
        repeats=dict(record.repeats),
        strides=[entry.strides for entry in record.inputs],
        device=next((entry.device for entry in (*record.outputs, *record.inputs)), "cpu").partition(":")[0],
        custom=record.kind != "builtin",
        parameters=record.parameters,
    )


class RecordCheck:
    def __init__(
        self, record: Record, forward: Forward, saved_inputs: SavedInputs, ask: Ask | None = None
    ) -> None:
        self._record, self._forward, self._ask = record, forward, ask or REFERENCE.judge
        self.call, self._got = forward.call, Results()
        try:
            self._read(saved_inputs)
            self.judgement = self._judge()
        except NoReference as error:
            self.judgement = Judgement(reason=error.reason, detail=error.detail)

    def finding(self, fault: Fault) -> Finding:
        record = self._record
        return Finding.at(
            record,
            fault.kind,
            fault.message,
            module_type=record.module_type,
            inputs=self._forward.inputs,
            input_names=record.input_names,
            outputs=shapes_of((*record.outputs, *record.grad_inputs)),
            worst=fault.worst,
            excess=fault.excess,
            rule=fault.rule,
            source=source_around(record.file, record.line),
            evidence=fault.evidence and _copied(fault.evidence),
        )

    def nonfinite(self) -> Finding | None:
        """The finding that the record's NaN or Inf would be."""
        if self.judgement.fault:
            return self.finding(self.judgement.fault)
        fault = self.judgement.nonfinite
        if fault is None:  # The op was not replayed, or only moves values.
            origins = (
                nonfinite_origin_in(self.call, pair, self._forward.traits.pointwise)
                for pair in paired(self.call, self._got, self._got)
            )
            fault = next(filter(None, origins), None)
        return self.finding(fault) if fault else None

    def _read(self, saved_inputs: SavedInputs) -> None:
        record, forward = self._record, self._forward
        if record.error or record.caveat:
            raise NoReference(record.caveat or RAISED, record.error or "")
        if forward.traits.skip == UNINITIALISED:  # Its input, if any, may have no values either.
            raise NoReference(UNINITIALISED)
        if record.phase == FORWARD:
            self.call = replace(forward.call, inputs=[_value(entry) for entry in record.inputs])
            self._got = results_of(record)
            return
        if len(forward.saved) < len(forward.inputs):
            raise NoReference(UNREADABLE)
        try:
            inputs = [saved_inputs.read(kept) for kept in forward.saved]
        except OSError as error:
            raise NoReference(INPUTS_LOST, str(error)) from None
        self.call = replace(
            forward.call,
            inputs=inputs,
            requires_grad=[entry is not None for entry in record.grad_inputs],
            grad_outputs=_values(record.grad_outputs),
            grad_strides=[entry.strides if entry else None for entry in record.grad_outputs],
            repeats=dict(record.repeats),
        )
        self._got = results_of(record)

    def _judge(self) -> Judgement:
        call, got, traits = self.call, self._got, self._forward.traits
        if traits.skip == STORAGE_VIEW and call.backward:  # Unlike the view, its backward computes.
            return Judgement(reason=OUTSIDE_INPUTS)
        if self._forward.opinion and (second := self._forward.opinion.on(call, got)):
            return second
        if traits.skip:
            return Judgement(reason=traits.skip)
        replayer = adapter(call.framework, Replayer)
        if traits.drops and (steady := replayer.without_dropout(call)):
            try:
                call, got = steady, replayer.rerun(steady, self._device())
            except Exception as error:
                return Judgement(reason=RANDOM_INSIDE, detail=f"a rerun without dropout failed: {error}")
        judgement = self._ask(call, got, self._forward.reference, traits=traits)
        if judgement.reason == RANDOM and (self._forward.reference or traits.engine):
            return Judgement(reason=RANDOM_INSIDE)
        return judgement

    def _device(self) -> str:
        return next(entry.device for entry in (*self._record.inputs, *self._record.grad_outputs) if entry)


def results_of(record: Record) -> Results:
    """Raises `NoReference` if a tensor has no values."""
    if record.phase != FORWARD:
        return Results(_values(record.grad_inputs))
    returned = {entry.content_id for entry in record.outputs}
    changed = {n: _value(entry) for n, entry in record.changed.items() if entry.content_id not in returned}
    return Results(_values(record.outputs), changed)


def shapes_of(entries: Iterable[TensorEntry | None]) -> tuple[tuple[tuple[int, ...], str], ...]:
    return tuple((entry.shape, entry.dtype) for entry in entries if entry)


def _values(entries: Sequence[TensorEntry | None]) -> list[Array | None]:
    return [_value(entry) if entry else None for entry in entries]


def _value(entry: TensorEntry) -> Array:
    if entry.sharding or (value := entry.value) is None:  # An op on shards may have used other ranks'.
        raise NoReference(UNREADABLE)
    return value


def _copied(evidence: Evidence) -> Evidence:
    """The call's arrays may map the file of saved inputs, whose room is used again."""
    return replace(evidence, call=evidence.call.mapped(lambda array: array.copy("K")))
