"""The layout of a trace file, and records as its data. docs/trace-format.md describes both."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any

import msgpack
from xxhash import xxh3_64_intdigest

from opscope.hooks.ops.arguments import Constant, Opaque, TensorSlot
from opscope.hooks.ops.record import BACKWARD, FORWARD, Record, Sharding, StoredValue, TensorEntry
from opscope.hooks.tensors.summary import Summary

MAGIC = b"\x89OPSCOPE"
VERSION = 1
START = struct.Struct("<8sI")
"""The magic and the version."""
HEAD = struct.Struct("<cQQ")
"""Of each frame: its kind, and the length and checksum of its body."""
TAIL = struct.Struct("<Q8s")
"""Where the END frame is, and the magic again."""

HEADER, NOTE, RECORD, TENSOR, INDEX, END = (bytes([kind]) for kind in b"HNRTIE")

_TUPLE, _SLICE, _SLOT, _CONSTANT, _OPAQUE, _COMPLEX, _ELLIPSIS, _INTEGER, _LIST, _DICT = range(10)
_DEEPEST = 32
_AS_IT_IS = frozenset({type(None), bool, float, str, bytes})


def pack(value: Any) -> bytes:
    return msgpack.packb(value, unicode_errors="surrogatepass")  # type: ignore[no-any-return]


def unpack(body: bytes) -> Any:
    return msgpack.unpackb(body, unicode_errors="surrogatepass")


def frame(kind: bytes, body: bytes) -> bytes:
    return HEAD.pack(kind, len(body), xxh3_64_intdigest(body)) + body


def record_as_data(record: Record, place: Callable[[StoredValue], int]) -> list[Any]:
    """`place` gives the offset of the frame that holds a tensor's elements."""

    def entry(each: TensorEntry | None) -> list[Any] | None:
        if each is None:
            return None
        stored = each.stored_value()
        return [
            *(each.shape, each.strides, each.dtype, each.device, each.requires_grad),
            *(each.producer, each.producer_ids),
            each.packed_summary,
            stored and (place(stored), stored.id),
            each.sharding,
        ]

    forward = record.phase == FORWARD
    return [
        *(record.id, record.op, record.number, record.phase, record.step, record.module, record.module_type),
        *(record.file, record.line, record.framework, record.function, record.kind),
        [_template_as_data(each) for each in record.args],
        {name: _template_as_data(each) for name, each in record.kwargs.items()},
        dict(record.precision),
        [entry(each) for each in (record.inputs if forward else record.grad_outputs)],
        [entry(each) for each in (record.outputs if forward else record.grad_inputs)],
        [(position, entry(each)) for position, each in record.changed.items()],
        list(record.repeats.items()),
        *(record.forward_id, record.differentiable, record.recomputed, record.error, record.caveat),
        *(record.bypassed, record.parameters),
    ]


_OPTIONAL_TEXT = (str, type(None))
_RECORD_TYPES = [(kind,) for kind in (int, str, int, str, int, str, str, str, int, str, str, str)]
_RECORD_TYPES += [(list,), (dict,), (dict,), (list,), (list,), (list,), (list,)]  # type: ignore[list-item]
_RECORD_TYPES += [(int, type(None)), (bool,), (bool,), _OPTIONAL_TEXT, _OPTIONAL_TEXT]  # type: ignore[list-item]
_ENTRY_TYPES = [(list,), (list,), (str,), (str,), (bool,), _OPTIONAL_TEXT, (list,)]


def record_from_data(data: Any, stored_at: Callable[[int, str, TensorEntry], StoredValue]) -> Record:
    """The reverse of `record_as_data`. Data of any other form raises ValueError, TypeError or the like."""

    def entry(fields: Any) -> TensorEntry:
        check(fields, _ENTRY_TYPES)
        shape, strides, dtype, device, requires_grad, producer, producer_ids, packed, place = fields[:9]
        if not all(type(number) is int for number in shape + strides + producer_ids):
            raise ValueError("an entry holds something other than whole numbers")
        made = TensorEntry(
            tuple(shape), tuple(strides), dtype, device, requires_grad, producer, tuple(producer_ids)
        )
        if packed is not None:
            made.summary_source = Summary.unpacked(packed)
        if place is not None:
            check(place, [(int,), (str,)])
            made.value_source = stored_at(place[0], place[1], made)
        if len(fields) > 9 and fields[9] is not None:
            made.sharding = _sharding_from_data(fields[9])
        return made

    check(data, _RECORD_TYPES)
    record = Record(*data[:12])
    args, kwargs, record.precision, taken, given, changed, repeats = data[12:19]
    record.forward_id, record.differentiable, record.recomputed, record.error, record.caveat = data[19:24]
    record.bypassed = data[24:25] == [True]
    if len(data) > 25:
        check(data[25], [(str,)] * len(data[25]))
        record.parameters = tuple(data[25])
    record.args = tuple(_template_from_data(each, 0) for each in args)
    record.kwargs = {name: _template_from_data(each, 0) for name, each in kwargs.items()}
    record.changed = {int(position): entry(each) for position, each in changed}
    record.repeats = {int(position): int(earlier) for position, earlier in repeats}
    if record.phase == FORWARD:
        record.inputs, record.outputs = [entry(each) for each in taken], [entry(each) for each in given]
    elif record.phase == BACKWARD:
        record.grad_outputs = [None if each is None else entry(each) for each in taken]
        record.grad_inputs = [None if each is None else entry(each) for each in given]
    else:
        raise ValueError("its phase is neither forward nor backward")
    return record


def _sharding_from_data(fields: Any) -> Sharding:
    check(fields, [(list,)] * 4)
    for items, kind in zip(fields, (int, str, int, int), strict=False):
        check(items, [(kind,)] * len(items))
    return Sharding(*map(tuple, fields[:4]))


def check(fields: Any, types: Sequence[tuple[type, ...]]) -> None:
    """A later release may add fields at the end without a new version."""
    if type(fields) is not list or len(fields) < len(types):
        raise ValueError("fields are missing")
    for field, allowed in zip(fields, types, strict=False):
        if type(field) not in allowed:
            raise ValueError(f"a field is of type {type(field).__name__}, not {allowed[0].__name__}")


def _template_as_data(value: Any) -> Any:
    """A list in the data is always a tag and its fields."""
    kind = type(value)
    if kind in _AS_IT_IS:
        return value
    if kind is TensorSlot:
        return _SLOT, value.index, value.framework
    if kind is int:
        return value if -(2**63) <= value < 2**64 else (_INTEGER, hex(value))
    if kind is tuple or kind is list:
        return _TUPLE if kind is tuple else _LIST, *map(_template_as_data, value)
    if kind is dict:
        return _DICT, *(_template_as_data(each) for pair in value.items() for each in pair)
    if kind is slice:
        return _SLICE, *map(_template_as_data, (value.start, value.stop, value.step))
    if kind is Constant:
        return _CONSTANT, value.kind, value.name
    if kind is complex:
        return _COMPLEX, value.real, value.imag
    return (_ELLIPSIS,) if value is ... else (_OPAQUE, value.type_name)


def _template_from_data(data: Any, depth: int) -> Any:
    if type(data) is int or type(data) in _AS_IT_IS:
        return data
    if type(data) is not list or depth > _DEEPEST:
        raise ValueError("an argument is of no known form")
    tag, *fields = data
    if tag in _LEAVES:
        types, make = _LEAVES[tag]
        check(fields, [(each,) for each in types])
        return make(*fields)
    return _CONTAINERS[tag]([_template_from_data(each, depth + 1) for each in fields])


_LEAVES: dict[int, tuple[tuple[type, ...], Callable[..., Any]]] = {
    _SLOT: ((int, str), TensorSlot),
    _CONSTANT: ((str, str), Constant),
    _OPAQUE: ((str,), Opaque),
    _COMPLEX: ((float, float), complex),
    _ELLIPSIS: ((), lambda: ...),
    _INTEGER: ((str,), lambda digits: int(digits, 16)),
}
_CONTAINERS: dict[int, Callable[[list[Any]], Any]] = {
    _TUPLE: tuple,
    _LIST: list,
    _SLICE: lambda items: slice(*items),
    _DICT: lambda items: dict(zip(items[::2], items[1::2], strict=True)),
}
