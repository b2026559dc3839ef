"""Values as a msgpack header, with the bytes of large tensors outside it.

None, bools, numbers, strings and dicts with string keys are msgpack's own. Everything else is a msgpack
array that starts with a tag. Decoding builds data only: it imports no class by name and runs nothing.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import reprlib
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import msgpack
import numpy as np

from opscope.hooks.frameworks.registry import FRAMEWORKS, adapter
from opscope.hooks.frameworks.tensors import Tensors, tensors_of, tensors_owning
from opscope.hooks.serialization.decoded import Fields, Output, fields_of, named_tuple
from opscope.hooks.tensors.arrays import flatten, raw_bytes, rebuild
from opscope.hooks.tensors.dtypes import name_of, numpy_dtype

if not (_nesting := os.environ.get("OPSCOPE_MAX_NESTING", "100").strip()).isdecimal():
    raise ValueError(f"OPSCOPE_MAX_NESTING is {_nesting!r}; make it a whole number")
MAX_NESTING = int(_nesting)
INLINE_BYTES = 1024
"""Data up to this size stays in the header, where it costs less than a frame of its own."""

# The tags are part of the protocol: add to the end, never reorder.
(
    LIST, TUPLE, TENSOR, BYTES, DICT, ORDERED_DICT, SET, FROZENSET, SLICE, RANGE, COMPLEX, ELLIPSIS,
    BIG_INT, BYTEARRAY, SCALAR, DTYPE, SCALAR_TYPE, PATH, NAMED_TUPLE, FIELDS, OUTPUT,
) = range(21)  # fmt: skip

PLAIN = frozenset({type(None), bool, int, float, str})
_UNPACKED = PLAIN | {bytes}
_COLLECTIONS: dict[type, int] = {list: LIST, tuple: TUPLE, set: SET, frozenset: FROZENSET, deque: LIST}
_local = threading.local()


class CodecError(ValueError):
    """A value cannot be encoded, or bytes are not an encoded value."""


Encoded = tuple[bytes, list[memoryview]]
"""A header and its buffers. Those may share the value's memory: send or copy them before it can change."""


def encode(value: object, name: str = "result") -> Encoded:
    """Encodes `value`. An error says where the trouble sits, calling the whole value `name`."""
    buffers: list[memoryview] = []
    trail: list[str] = []
    try:
        if tensors := tensors_of(value):
            tree = _array([TENSOR, tensors.framework], tensors.to_numpy(value), buffers)
        else:
            tree = _Encoder(buffers, trail).node(value, MAX_NESTING)
        return _pack(tree), buffers
    except (ValueError, RecursionError) as error:
        steps = trail[::-1]
        where = "".join(steps if len(steps) <= 12 else [*steps[:12], "..."])
        raise CodecError(f"cannot encode {name}{where}: {error}") from None


def encode_plain(values: Iterable[Any]) -> Encoded | None:
    """Encodes a list of numbers, strings and distinct tensors, if that loses nothing of them."""
    seen = []
    tree: list[Any] = [LIST]
    buffers: list[memoryview] = []
    for value in values:
        if type(value) not in PLAIN:
            tensors = tensors_of(value)
            if not tensors or not tensors.is_plain(value) or id(value) in seen:
                return None
            seen.append(id(value))
            value = _array([TENSOR, tensors.framework], tensors.to_numpy(value), buffers)
        tree.append(value)
    return _pack(tree), buffers


def decode(header: bytes | memoryview, buffers: Sequence[Any] = (), frameworks: bool = True) -> Any:
    """The reverse of `encode`. A tensor takes over its buffer if that is writable and aligned.

    Tensors come as NumPy arrays if their framework is not installed, or `frameworks` is false.
    """
    try:
        tree = msgpack.unpackb(header, unicode_errors="surrogatepass")
        return _value(tree, dict(enumerate(buffers)) if buffers else {}, frameworks, MAX_NESTING)
    except (ValueError, TypeError, LookupError, OverflowError, RuntimeError) as error:
        raise CodecError(f"cannot decode a value: {str(error) or 'it is not msgpack'}") from None


def _pack(tree: object) -> bytes:
    try:
        packer = _local.packer
    except AttributeError:  # Making a packer costs more than packing a small value.
        packer = _local.packer = msgpack.Packer(default=_big_int, unicode_errors="surrogatepass")
    header: bytes = packer.pack(tree)
    if len(header) > 1 << 20:
        del _local.packer  # It would keep its grown buffer.
    return header


def _big_int(value: int) -> list[Any]:
    return [BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)]


def _too_deep() -> ValueError:
    return ValueError(
        f"it contains itself, or is nested more than {MAX_NESTING} deep (the limit is OPSCOPE_MAX_NESTING)"
    )


def _array(node: list[Any], array: Any, buffers: list[memoryview]) -> list[Any]:
    dtype = name_of(array.dtype)  # First, since it refuses the dtypes that have no raw bytes.
    strides, elements = flatten(array)
    data = elements.tobytes() if elements.nbytes <= INLINE_BYTES else _outside(raw_bytes(elements), buffers)
    node += dtype, array.shape, strides, data
    return node


def _outside(data: memoryview, buffers: list[memoryview]) -> int:
    buffers.append(data)
    return len(buffers) - 1


class _Encoder:
    __slots__ = ("_in_output", "buffers", "trail")

    def __init__(self, buffers: list[memoryview], trail: list[str]) -> None:
        self.buffers = buffers
        self.trail = trail  # The way to a failure, innermost first, written as the error unwinds.
        self._in_output = False

    def node(self, value: Any, room: int) -> Any:
        """`room` is how many more levels may be nested."""
        kind = type(value)
        if kind in PLAIN:
            return value
        if tensors := tensors_of(value):
            return _array([TENSOR, tensors.framework], tensors.to_numpy(value), self.buffers)
        if kind in _COLLECTIONS:
            return self._items([_COLLECTIONS[kind]], value, room)
        if kind is dict:
            return self._mapping(value, room)
        if kind is bytes:
            return value if len(value) <= INLINE_BYTES else [BYTES, _outside(memoryview(value), self.buffers)]
        return self._leaf(value) or self._structure(value, room)

    def _items(self, node: list[Any], items: Iterable[Any], room: int) -> list[Any]:
        if not room:
            raise _too_deep()
        start = len(node)
        try:
            for item in items:
                node.append(item if type(item) in PLAIN else self.node(item, room - 1))
        except ValueError:
            self.trail.append(f"[{len(node) - start}]")
            raise
        return node

    def _mapping(self, mapping: Mapping[Any, Any], room: int, tag: int = DICT) -> Any:
        if not room:
            raise _too_deep()
        node, string_keys = {}, True
        try:
            for key, item in mapping.items():
                node[key] = item if type(item) in PLAIN else self.node(item, room - 1)
                if type(key) is not str:
                    string_keys = False
        except ValueError:
            self.trail.append(f".{key}" if tag == FIELDS else f"[{reprlib.repr(key)}]")
            raise
        if string_keys and tag != ORDERED_DICT:
            return node
        try:
            return [tag, self._items([LIST], node, room), [LIST, *node.values()]]
        except ValueError:
            self.trail.append(".keys()")
            raise

    def _leaf(self, value: Any) -> list[Any] | None:
        if isinstance(value, np.generic) and not isinstance(value, str | bytes):
            return _array([SCALAR], np.asarray(value), self.buffers)
        if isinstance(value, complex):
            return [COMPLEX, value.real, value.imag]
        if isinstance(value, bytearray):
            return [BYTEARRAY, _outside(memoryview(bytes(value)), self.buffers)]
        if isinstance(value, PurePath):
            return [PATH, str(value)]
        if isinstance(value, type) and issubclass(value, np.generic):
            return [SCALAR_TYPE, name_of(np.dtype(value))]
        if (owner := tensors_owning(value)) and (name := owner.dtype_name(value)):
            return [DTYPE, owner.framework, name]
        return [ELLIPSIS] if value is ... else None

    def _structure(self, value: Any, room: int) -> Any:
        kind = type(value)
        if kind is slice or kind is range:
            return self._items(
                [SLICE if kind is slice else RANGE], (value.start, value.stop, value.step), room
            )
        names = getattr(kind, "_fields", getattr(kind, "__match_args__", ()))
        if isinstance(value, tuple) and 0 < len(names) == len(value):
            fields = dict(zip(names, value, strict=True))
            return [NAMED_TUPLE, kind.__name__, self._mapping(fields, room, FIELDS)]
        if isinstance(value, Fields | Output) or dataclasses.is_dataclass(kind):
            return self._dataclass(value, room)
        if isinstance(value, Mapping):
            return self._mapping(value, room, ORDERED_DICT if isinstance(value, OrderedDict) else DICT)
        if isinstance(value, str):
            return str.__str__(value)
        for base in (int, float, bytes, *_COLLECTIONS):
            if isinstance(value, base):
                return self.node(base(value), room)
        if (owner := tensors_owning(value)) and (known := owner.constant(value)) and known.kind == "device":
            return known.name
        # A model's output holds its key-value cache, which is an ordinary object with tensors in it.
        if kind is SimpleNamespace or (
            self._in_output and hasattr(value, "__dict__") and not callable(value)
        ):
            fields = {name: item for name, item in vars(value).items() if not callable(item)}
            return [FIELDS, kind.__name__, self._mapping(fields, room, FIELDS)]
        raise ValueError(
            f"it is of type {kind.__module__}.{kind.__qualname__}. "
            "Use tensors, numbers, strings, containers and dataclasses"
        )

    def _dataclass(self, value: Any, room: int) -> list[Any]:
        type_name, fields = fields_of(value)
        if not isinstance(value, Mapping):
            return [FIELDS, type_name, self._mapping(fields, room, FIELDS)]
        outer, self._in_output = self._in_output, True
        node = [OUTPUT, type_name, self._mapping({**fields, **value}, room, FIELDS)]
        self._in_output = outer
        return node


def _checked(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise ValueError(f"found {type(value).__name__} in place of {kind.__name__}")
    return value


def _named_tuple(type_name: str, fields: dict[str, Any]) -> Any:
    return named_tuple(_checked(str, type_name), tuple(_checked(dict, fields)))(*fields.values())


def _pairs(keys: list[Any], values: list[Any]) -> Iterable[tuple[Any, Any]]:
    return zip(_checked(list, keys), _checked(list, values), strict=True)


_FROM_ITEMS: dict[int, Callable[..., Any]] = {
    DICT: lambda keys, values: dict(_pairs(keys, values)),
    ORDERED_DICT: lambda keys, values: OrderedDict(_pairs(keys, values)),
    SET: lambda *items: set(items),
    FROZENSET: lambda *items: frozenset(items),
    SLICE: slice,
    RANGE: range,
    COMPLEX: complex,
    ELLIPSIS: lambda: ...,
    BIG_INT: lambda data: int.from_bytes(_checked(bytes, data), "little", signed=True),
    SCALAR_TYPE: lambda name: numpy_dtype(name).type,
    PATH: Path,
    NAMED_TUPLE: _named_tuple,
    FIELDS: lambda type_name, fields: Fields(_checked(str, type_name), _checked(dict, fields)),
    OUTPUT: lambda type_name, fields: Output(_checked(str, type_name), _checked(dict, fields)),
}
_NESTING = frozenset({LIST, TUPLE, SET, FROZENSET, SLICE, RANGE})


@functools.lru_cache(maxsize=16)
def _installed(framework: str) -> Tensors | None:
    try:
        return adapter(framework, Tensors) if framework in FRAMEWORKS else None
    except ImportError:
        return None


def _value(node: Any, buffers: dict[int, Any], frameworks: bool, room: int) -> Any:
    """`buffers` are those that no node has claimed yet. `room` is how many more levels may be nested."""
    if type(node) is not list or not node or type(tag := node[0]) is not int:
        return _untagged(node, buffers, frameworks, room)
    if tag == TENSOR:
        _, framework, dtype, shape, strides, data = node
        array = rebuild(dtype, shape, strides, data if type(data) is bytes else _data(buffers, data))
        tensors = framework != "numpy" and frameworks and _installed(framework)
        return tensors.from_numpy(array) if tensors else array
    if tag in _NESTING:
        if not room:
            raise _too_deep()
        room -= 1
    elif tag not in _FROM_ITEMS:
        return _leaf(buffers, frameworks, *node)
    items = []
    for item in node[1:]:
        items.append(item if type(item) in _UNPACKED else _value(item, buffers, frameworks, room))
    return items if tag == LIST else tuple(items) if tag == TUPLE else _FROM_ITEMS[tag](*items)


def _untagged(node: Any, buffers: dict[int, Any], frameworks: bool, room: int) -> Any:
    if type(node) in _UNPACKED:
        return node
    if type(node) is not dict:
        raise ValueError("a node has no tag")
    if not room:
        raise _too_deep()
    for key, item in node.items():
        if type(item) not in _UNPACKED:
            node[key] = _value(item, buffers, frameworks, room - 1)
    return node


def _leaf(buffers: dict[int, Any], frameworks: bool, tag: int, *parts: Any) -> Any:
    if tag in (BYTES, BYTEARRAY):
        return (bytes if tag == BYTES else bytearray)(_data(buffers, *parts))
    if tag == SCALAR:
        dtype, _, _, data = parts
        return rebuild(dtype, (), None, _data(buffers, data))[()]
    if tag == DTYPE:
        framework, name = parts
        tensors = frameworks and _installed(framework)
        return tensors.dtype_of(_checked(str, name)) if tensors else numpy_dtype(name)
    raise ValueError(f"there is no tag {tag}; the sender's opscope may be newer")


def _data(buffers: dict[int, Any], data: Any) -> Any:
    """Each buffer is given out once, so that a small message cannot claim much memory."""
    if type(data) is bytes:
        return data
    if type(data) is not int or data not in buffers:
        raise ValueError("a tensor names a buffer that did not come with it")
    return buffers.pop(data)
