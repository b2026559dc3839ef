"""Restates a record of an op on distributed tensors as one on plain tensors, which the judge can replay.

Such an op runs on each rank's shards, once the framework has redistributed its inputs as it sees fit. So the
record to judge has the shards as they were after that. Two kinds of op speak of the whole tensor instead: one
that is given a shape, and the backward of a reduction across ranks. They are replayed on whole tensors, with
zeros for the other ranks' shards, which no result on this rank can depend on unless the op communicates.
Whatever fits neither case gets a caveat, and is not judged.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from opscope.hooks.auditing.gaps import ON_SHARDS
from opscope.hooks.ops.record import Record, StoredValue, TensorEntry, content_id
from opscope.hooks.ops.traits import plain_name, traits_of
from opscope.hooks.recording.sink import Copy
from opscope.hooks.tensors.arrays import raw_bytes
from opscope.hooks.tensors.dtypes import numpy_dtype
from opscope.hooks.tensors.formats import limits_of

_TAKES_A_SHAPE = frozenset(
    {"view", "reshape", "unflatten", "expand", "broadcast_to", "_unsafe_view", "new_zeros", "repeat"}
)
_GRADIENT_READS_NO_INPUT = frozenset({"add", "sub"})


class Redistribution(NamedTuple):
    before: TensorEntry
    after: TensorEntry

    @property
    def contents(self) -> tuple[str | None, str | None]:
        return self.before.content_id, self.after.content_id

    @property
    def only_divides(self) -> bool:
        """Whether a replica became a term of a sum over ranks, as a bias does."""
        return _kinds(self.before) != _kinds(self.after) and all(
            old == new or (old, new) == ("replicate", "partial")
            for old, new in zip(_kinds(self.before), _kinds(self.after), strict=True)
        )


class _Unjudgeable(Exception):
    pass


@dataclass(frozen=True, slots=True)
class ShardedCall:
    """What a forward record leaves for its backward ones. It holds no values."""

    whole: bool
    """Whether they are replayed on whole tensors."""
    inputs: list[tuple[int, ...]]
    outputs: list[tuple[int, ...]]
    redistributed: frozenset[tuple[str | None, str | None]]
    """Inputs that the backward must redistribute as the forward did, if it is to be the same maths."""


def is_sharded(record: Record) -> bool:
    entries = (*record.inputs, *record.outputs, *record.grad_outputs, *record.grad_inputs)
    return any(entry and entry.sharding for entry in entries)


def plain_forward(
    record: Record, moves: Sequence[Redistribution], communicated: bool
) -> tuple[Record, Record, ShardedCall | None]:
    """Gives the record to judge, the one whose inputs the backward is judged from, and what that needs."""
    op = plain_name(record.op)
    try:
        if communicated or record.kind != "builtin":
            raise _Unjudgeable
        inputs = _after(record.inputs, moves)
        restate = _whole if op in _TAKES_A_SHAPE else _local
        judged = saved = replace(
            record,
            inputs=[*map(restate, inputs)],
            outputs=[*map(restate, record.outputs)],
            changed={position: restate(entry) for position, entry in record.changed.items()},
            repeats={
                at: to
                for at, to in record.repeats.items()
                if inputs[at] is record.inputs[at] and inputs[to] is record.inputs[to]
            },
        )
        reduces = _has_partial(record.outputs) and not (_has_partial(record.inputs) or traits_of(op).engine)
        if reduces and record.differentiable and restate is _local:
            saved = replace(record, inputs=[*map(_whole, record.inputs)], outputs=judged.outputs)
            moves = ()
    except _Unjudgeable:
        doubtful = replace(record, caveat=ON_SHARDS)
        return doubtful, doubtful, None
    reads_inputs = op not in _GRADIENT_READS_NO_INPUT and not traits_of(op).moves
    return (
        judged,
        saved,
        ShardedCall(
            restate is _whole,
            [entry.shape for entry in saved.inputs],
            [entry.shape for entry in saved.outputs],
            frozenset(move.contents for move in moves if reads_inputs and not move.only_divides),
        ),
    )


def plain_backward(
    record: Record, forward: ShardedCall | None, moves: Sequence[Redistribution], communicated: bool
) -> Record:
    try:
        if forward is None or communicated or not forward.redistributed <= {m.contents for m in moves}:
            raise _Unjudgeable
        others = [move for move in moves if move.contents not in forward.redistributed]
        given = iter(_after([entry for entry in record.grad_outputs if entry], others))
        restate = _whole if forward.whole else _local
        grad_outputs = [entry and restate(next(given)) for entry in record.grad_outputs]
        grad_inputs = [entry and restate(entry) for entry in record.grad_inputs]
        for entries, shapes in ((grad_outputs, forward.outputs), (grad_inputs, forward.inputs)):
            if any(entry and entry.shape != shape for entry, shape in zip(entries, shapes, strict=True)):
                raise _Unjudgeable
    except _Unjudgeable:
        return replace(record, caveat=record.caveat or ON_SHARDS)
    return replace(record, grad_outputs=grad_outputs, grad_inputs=grad_inputs)


def _after(entries: Sequence[TensorEntry], moves: Sequence[Redistribution]) -> list[TensorEntry]:
    """The entries as they were redistributed. Raises if anything else was, such as an intermediate result."""
    result, unused = [], list(moves)
    for entry in entries:
        if (move := next((move for move in unused if _is_of(move, entry)), None)) is None:
            result.append(entry)
            continue
        unused.remove(move)
        before, after = move
        if (before.shape, before.strides) == (entry.shape, entry.strides):
            layout = after
        elif (before.shape, before.strides) == (after.shape, after.strides):  # It was a view of the entry.
            layout = entry
        else:
            raise _Unjudgeable
        sharding = after.sharding and entry.sharding and after.sharding._replace(shape=entry.sharding.shape)
        moved = replace(entry, shape=layout.shape, strides=layout.strides, sharding=sharding)
        moved.summary_source, moved.value_source = after.summary_source, _stored_as(after, entry.dtype)
        result.append(moved)
    if any(move.contents not in {each.contents for each in moves if each not in unused} for move in unused):
        raise _Unjudgeable
    return result


def _is_of(move: Redistribution, entry: TensorEntry) -> bool:
    """Under autocast, it is a narrower copy of the entry that is redistributed."""
    before = move.before
    if _kinds(entry) != _kinds(before) or math.prod(entry.shape) != math.prod(before.shape):
        return False
    stored = _stored_as(entry, before.dtype)
    return (stored and stored.id) == before.content_id


def _stored_as(entry: TensorEntry, dtype: str) -> StoredValue | None:
    stored = entry.stored_value()
    if stored is None or entry.dtype == dtype or not (limits_of(entry.dtype) and limits_of(dtype)):
        return stored
    with np.errstate(all="ignore"):
        elements = stored.read().astype(numpy_dtype(dtype))
    return Copy(content_id(dtype, raw_bytes(elements)), elements)


def _kinds(entry: TensorEntry) -> list[str]:
    """Its placements without their axes, which a view changes."""
    return [each.partition("(")[0] for each in entry.sharding.placements] if entry.sharding else []


def _has_partial(entries: Sequence[TensorEntry]) -> bool:
    return any("partial" in _kinds(entry) for entry in entries)


def _local(entry: TensorEntry) -> TensorEntry:
    return replace(entry, sharding=None)


def _whole(entry: TensorEntry) -> TensorEntry:
    """The shard in its place in a tensor of zeros."""
    sharding, shard = entry.sharding, entry.value
    if sharding is None or sharding.shape == entry.shape:
        return _local(entry)
    if shard is None or "strided_shard" in _kinds(entry) or not sharding.coordinate:
        raise _Unjudgeable
    whole = place = np.zeros(sharding.shape, shard.dtype)
    for placement, count, position in zip(
        sharding.placements, sharding.mesh, sharding.coordinate, strict=True
    ):
        if placement.startswith("shard("):
            axis = int(placement.removeprefix("shard(").removesuffix(")")) % whole.ndim
            length = -(-place.shape[axis] // count)
            place = place[(slice(None),) * axis + (slice(position * length, (position + 1) * length),)]
    if place.shape != shard.shape:
        raise _Unjudgeable
    place[...] = shard
    flat, strides = whole.reshape(-1), tuple(step // whole.itemsize for step in whole.strides)
    stored = Copy(content_id(entry.dtype, raw_bytes(flat)), flat)
    return replace(entry, shape=whole.shape, strides=strides, value_source=stored, sharding=None)
