"""The cells of `--like`: each distinct call that a trace holds, with inputs of the same kind."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from opscope.hooks.auditing.record_check import call_of
from opscope.hooks.ops.call import Array
from opscope.hooks.ops.record import BACKWARD, FORWARD, Record, TensorEntry
from opscope.hooks.tensors.formats import is_mask, limits_of
from opscope.hooks.tensors.guards import contiguous_strides
from opscope.hooks.trace.trace import Trace
from opscope.worker.cases.case import TensorSpec
from opscope.worker.sweep.cell import FRAMEWORK, Cell, RecordedCall

_LARGEST_KEPT = 1 << 20
"""Integers may be offsets or lengths, which random ones are not. Up to so many are sent as they were."""


def cells_like(trace: Trace, dtypes: Sequence[str]) -> list[Cell]:
    """With `dtypes`, a call on floats is made in each float among them, and another if its dtype is."""
    backwards = {record.forward_id: record for record in trace if record.phase == BACKWARD}
    calls: dict[tuple[str, str], dict[Hashable, RecordedCall]] = defaultdict(dict)
    for record in filter(_is_call, trace):
        own = _dtype_of(record)
        wanted = [each for each in dtypes if each == own or (_is_float(each) and _is_float(own))]
        for dtype in wanted if dtypes else [own]:
            backward = backwards.get(record.id)
            key = _signature(record), backward and _layouts(backward.grad_outputs)
            if key not in (known := calls[record.op.rstrip("_"), dtype]):
                known[key] = _recorded(record, backward, dtype)
    return [Cell(op, dtype, tuple(known.values())) for (op, dtype), known in sorted(calls.items())]


def _is_call(record: Record) -> bool:
    tensors = [*record.inputs, *record.outputs]
    return (
        (record.phase, record.framework) == (FORWARD, FRAMEWORK)
        and record.kind in ("builtin", "custom")
        and any(entry.device != "meta" for entry in tensors)
    )


def _is_float(dtype: str) -> bool:
    return "float" in dtype


def _dtype_of(record: Record) -> str:
    dtypes = [entry.dtype for entry in (*record.inputs, *record.outputs)]
    if (
        (lowered := record.precision.get("autocast"))
        and record.outputs
        and record.outputs[0].dtype == lowered
    ):
        return str(lowered)
    return next(filter(limits_of, dtypes), dtypes[0])


def _layouts(entries: Sequence[TensorEntry | None]) -> Hashable:
    return tuple(entry and (entry.shape, entry.strides, entry.dtype) for entry in entries)


def _signature(record: Record) -> Hashable:
    """Calls that differ only in a float, such as a learning rate, take the same path through a kernel."""
    arguments = [
        (key, bool(value) if isinstance(value, float) else value) for key, value in record.arguments.items()
    ]
    return record.function, repr(arguments), _layouts(record.inputs)


def _recorded(record: Record, backward: Record | None, dtype: str) -> RecordedCall:
    own = _dtype_of(record)
    lowered = record.precision.get("autocast") == own  # Autocast casts every float before the kernel runs.
    inputs = [
        _input(entry, dtype if entry.dtype == own or (lowered and _is_float(entry.dtype)) else entry.dtype)
        for entry in record.inputs
    ]
    call = replace(
        call_of(record),
        precision={},
        repeats={},
        strides=[entry.strides or contiguous_strides(entry.shape) for entry in record.inputs],
        requires_grad=[entry is not None for entry in backward.grad_inputs] if backward else [],
        grad_strides=[entry.strides if entry else None for entry in backward.grad_outputs]
        if backward
        else (),
    )
    return RecordedCall(call, inputs)


def _input(entry: TensorEntry, dtype: str) -> TensorSpec | Array:
    strides = contiguous_strides(entry.shape)
    spec = TensorSpec(entry.shape, dtype, strides, 0, entry.shape[0] * strides[0] if strides else 1)
    if not limits_of(dtype) and spec.storage <= _LARGEST_KEPT and (value := entry.value) is not None:
        return value.copy("C")
    low, high, limits = entry.min, entry.max, limits_of(dtype)
    if low is None or high is None or not low <= high:
        return spec
    if limits and is_mask(low) and not is_mask(high):
        return replace(spec, low=high - 1, high=high, musts=(max(low, -limits.largest),))
    return replace(spec, low=low, high=high)
