"""Turns records into the calls and results that the judge takes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from opscope.hooks.op_call import Array, OpCall, Results
from opscope.hooks.record import Entry, Record


class Unreadable(Exception):
    """A tensor has no values that can be read, as a sparse or a meta one."""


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
    )


def forward_results(record: Record) -> Results:
    returned = {entry.content_id for entry in record.outputs}
    changed = {n: entry for n, entry in record.changed.items() if entry.content_id not in returned}
    return Results([*values_of(record.outputs)], dict(zip(changed, values_of(changed.values()), strict=True)))


def backward_of(forward: OpCall, record: Record) -> tuple[OpCall, Results]:
    """The call and the results of a backward record, given its forward call."""
    call = replace(
        forward,
        requires_grad=[entry is not None for entry in record.grad_inputs],
        grad_outputs=[entry and _value(entry) for entry in record.grad_outputs],
        grad_strides=[entry and entry.strides for entry in record.grad_outputs],
        repeats=dict(record.repeats),
    )
    return call, Results([entry and _value(entry) for entry in record.grad_inputs])


def values_of(entries: Iterable[Entry]) -> list[Array]:
    return [_value(entry) for entry in entries]


def _value(entry: Entry) -> Array:
    if (value := entry.value) is None:
        raise Unreadable
    return value
