"""What the columns of a table mean: from one row's cells to a `Case`."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from opscope.client.cases.literals import excerpt, parse_literal
from opscope.hooks.ops.arguments import leaves
from opscope.hooks.tensors.guards import contiguous_strides
from opscope.worker.cases.case import (
    NO_REFERENCE,
    BadCase,
    Case,
    Input,
    TensorSpec,
    dtype_named,
)

NAME, FUNCTION, SHAPES, DTYPES = "testcase_name", "api_name", "tensor_view_shapes", "tensor_dtypes"
STORAGES, STRIDES, OFFSETS = "tensor_storage_shapes", "tensor_view_strides", "tensor_view_offsets"
OUTS, REFERENCE, RANGES = "output_tensor_indexes", "golden_api", "input_data_ranges"
TOLERANCES, ATOLS, ENABLED = "precision_tolerances", "absolute_precision", "is_enabled"
FORMATS, CHIPS = "tensor_formats", "soc_series"
ATTRIBUTES = ("attributes", *(f"attributes{number}" for number in range(1, 10)))

REQUIRED = (FUNCTION, SHAPES, DTYPES)
_OPTIONAL = (NAME, STORAGES, STRIDES, OFFSETS, OUTS, REFERENCE, RANGES, TOLERANCES, ATOLS, ENABLED)
KNOWN = (*REQUIRED, *_OPTIONAL, *ATTRIBUTES, FORMATS, CHIPS)
ALSO_CARRIED = (FORMATS, CHIPS)

_SWITCH = dict.fromkeys(["", "true", "1", "1.0", "yes", "y", "on"], True)
_SWITCH |= dict.fromkeys(["false", "0", "0.0", "no", "n", "off"], False)
_PLAIN_FORMATS = frozenset({"ND", "NCL", "NLC", "NCHW", "NHWC", "HWCN", "NCDHW", "NDHWC", "DHWCN"})
"""These only name a tensor's axes. The others are tilings in an NPU's memory."""
_DECIMAL_COMMA = re.compile(r"\d+,\d+(e[-+]?\d+)?", re.IGNORECASE)

Cells = Mapping[str, str]
Place = tuple[int, int | None]
"""Which input a tensor is, and where in it if that is a list."""


def _is_enabled(cells: Cells) -> bool:
    text = cells.get(ENABLED, "")
    if text.lower() not in _SWITCH:
        raise BadCase(ENABLED, f"{excerpt(text)} is neither true nor false")
    return _SWITCH[text.lower()]


def why_skipped(cells: Cells) -> str:
    """Empty for a row that is to run."""
    if not _is_enabled(cells):
        return f"disabled by {ENABLED}"
    with _reading(cells, FORMATS) as value:
        tiled = [name for name in _words(value) if name.upper() not in _PLAIN_FORMATS]
    if tiled:
        return f"{FORMATS} asks for {excerpt(tiled[0])}, and only plain formats such as ND can be made"
    return ""


def case_of(name: str, cells: Cells) -> Case:
    """Raises `BadCase`, which names the column."""
    function = _function(cells, FUNCTION)
    if function is None:
        raise BadCase(FUNCTION, "it is empty. Name a function, such as torch.add")
    inputs = _inputs(cells)
    disabled = cells.get(REFERENCE, "").strip("'\"").lower() == NO_REFERENCE
    reference = NO_REFERENCE if disabled else _function(cells, REFERENCE)
    attributes: dict[str, Any] = {}
    for column in filter(cells.get, ATTRIBUTES):
        with _reading(cells, column) as value:
            attributes |= _attributes(value)
    with _reading(cells, OUTS) as value:
        outs = _outs(value, inputs)
    with _reading(cells, TOLERANCES) as value:
        tolerances = tuple(map(_tolerance, _flat(_entries(value, _is_numbers), _is_numbers)))
    with _reading(cells, ATOLS) as value:
        atols = tuple(map(_atol, _flat(_entries(value, _is_scalar), _is_scalar)))
    with _reading(cells, CHIPS) as value:
        chips = tuple(_words(value))
    reference = None if reference == function else reference
    return Case(name, function, inputs, attributes, outs, reference, tolerances, atols, chips)


@contextmanager
def _reading(cells: Cells, column: str) -> Iterator[Any]:
    """Gives a cell's value, None if it is empty, and blames the column for a ValueError in the block."""
    text = cells.get(column, "")
    if column == ATOLS and _DECIMAL_COMMA.fullmatch(text):
        text = text.replace(",", ".")
    try:
        yield parse_literal(text) if text else None
    except (ValueError, OverflowError) as error:
        raise BadCase(column, str(error)) from None


def _function(cells: Cells, column: str) -> str | None:
    name = cells.get(column, "").strip("'\"")
    if name in ("", "None"):
        return None
    if "." not in name or not all(part.isidentifier() for part in name.split(".")):
        raise BadCase(column, f"{excerpt(name)} is not the dotted name of a function, such as torch.add")
    return name


def _inputs(cells: Cells) -> list[Input]:
    with _reading(cells, SHAPES) as value:
        if value is None and not any(map(cells.get, ATTRIBUTES)):  # A factory has only attributes.
            raise ValueError("it is empty. Give shapes such as ((2,3),(2,3)), or () for no tensors")
        layout = _entries(value, _is_numbers)
        shapes = {place: _lengths(shape) for place, shape in _places(layout) if shape is not None}

    def per_tensor(
        column: str, is_leaf: Callable[[Any], bool], read: Callable[[Any], Any]
    ) -> dict[Place, Any]:
        with _reading(cells, column) as value:
            spread = _spread(_entries(value, is_leaf), layout, is_leaf)
            return {place: read(spread.get(place)) for place in shapes}

    dtypes = per_tensor(DTYPES, _is_scalar, _dtype)
    ranges = per_tensor(RANGES, _is_numbers, _range)
    storages = per_tensor(STORAGES, _is_numbers, lambda shape: _lengths(shape) if shape else None)
    strides = per_tensor(STRIDES, _is_numbers, lambda steps: _lengths(steps) if steps else None)
    offsets = per_tensor(OFFSETS, _is_scalar, lambda offset: _lengths(offset or 0)[0])
    specs = {
        place: TensorSpec(
            shape,
            dtypes[place],
            *_view(shape, strides[place], offsets[place], storages[place]),
            *ranges[place],
        )
        for place, shape in shapes.items()
    }
    return [
        specs.get((index, None)) if _is_numbers(entry) else [specs.get((index, n)) for n in range(len(entry))]
        for index, entry in enumerate(layout)
    ]


def _words(value: Any) -> list[str]:
    words = [leaf for leaf in leaves(value) if leaf not in (None, "")]
    if not all(isinstance(word, str) for word in words):
        raise ValueError(f"{excerpt(value)} is not made of names")
    return words


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, tuple | list)


def _is_numbers(value: Any) -> bool:
    return _is_scalar(value) or all(map(_is_scalar, value))


def _listed(value: Any) -> list[Any]:
    return [value] if _is_scalar(value) else list(value)


def _entries(value: Any, is_leaf: Callable[[Any], bool]) -> list[Any]:
    """A cell's entries. `((2,3))` lacks its comma, and is one entry all the same."""
    if value is None:
        return []
    if _is_scalar(value) or (is_leaf(value) and any(item is not None for item in value)):
        return [value]
    return list(value)


def _flat(entries: list[Any], is_leaf: Callable[[Any], bool]) -> list[Any]:
    return [item for entry in entries for item in ([entry] if is_leaf(entry) else entry)]


def _places(layout: list[Any]) -> Iterator[tuple[Place, Any]]:
    for index, entry in enumerate(layout):
        if _is_numbers(entry):
            yield (index, None), entry
        else:
            yield from (((index, number), shape) for number, shape in enumerate(entry))


def _spread(entries: list[Any], layout: list[Any], is_leaf: Callable[[Any], bool]) -> dict[Place, Any]:
    """Each tensor's entry. They may be nested as the shapes are, or flat, or one for all."""
    places = dict(_places(layout))
    present = [place for place, shape in places.items() if shape is not None]
    if len(entries) == 1 and is_leaf(entries[0]):
        return dict.fromkeys(places, entries[0])
    if len(entries) != len(layout) and all(map(is_leaf, entries)):
        for candidates in (list(places), present):
            if len(entries) == len(candidates):
                return dict(zip(candidates, entries, strict=True))
    if any(entry is not None for entry in entries[len(layout) :]):
        raise ValueError(f"it has {len(entries)} entries, and {SHAPES} has {len(layout)}")
    found: dict[Place, Any] = {}
    for index, entry in enumerate(entries):
        members = [place for place in places if place[0] == index]
        group = [entry] if is_leaf(entry) else list(entry)
        if len(group) not in (1, len(members)):
            raise ValueError(f"{excerpt(entry)} has {len(group)} entries for {len(members)} tensors")
        found.update(zip(members, group * len(members), strict=False))
    return found


def _lengths(value: Any) -> tuple[int, ...]:
    lengths = tuple(_listed(value))
    if not all(type(length) is int and length >= 0 for length in lengths):
        raise ValueError(f"{excerpt(value)} is not made of whole numbers from 0 up")
    return lengths


def _dtype(value: Any) -> str:
    if value is None:
        raise ValueError("a tensor has no dtype. Give one for each, or one for all, such as ('float32',)")
    name = dtype_named(value) if isinstance(value, str) else None
    if name is None:
        raise ValueError(f"{excerpt(value)} is not a dtype, such as float32, fp16, bf16, int64 or bool")
    return name


def _range(value: Any) -> tuple[Any, ...]:
    """The `low`, `high` and `musts` of a `TensorSpec`. Bounds that are given must appear too."""
    given = [] if value is None else _listed(value)
    if not given:
        return ()
    if not all(item is None or isinstance(item, int | float) for item in given):
        raise ValueError(f"{excerpt(value)} is not (min, max, values that must appear...)")
    bounds = (given * 2)[:2]
    low, high = (default if bound is None else bound for bound, default in zip(bounds, (-2, 2), strict=True))
    if low > high:
        raise ValueError(f"the min of {excerpt(value)} is above its max, {high}")
    return low, high, tuple(item for item in given[2:] + bounds if item is not None)


def _view(
    shape: tuple[int, ...], strides: tuple[int, ...] | None, offset: int, storage: tuple[int, ...] | None
) -> tuple[tuple[int, ...], int, int]:
    strides = strides if strides and shape else contiguous_strides(shape)
    if len(strides) != len(shape):
        raise BadCase(STRIDES, f"{strides} does not have one stride for each axis of the shape {shape}")
    last = sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    needed = offset + (0 if 0 in shape else last + 1)
    size = needed if storage is None else math.prod(storage)
    if size < needed:
        view = f"the shape {shape} with strides {strides} and offset {offset}"
        raise BadCase(STORAGES, f"{storage} holds {size} elements, and {view} needs {needed}")
    return strides, offset, size


def _attributes(value: Any) -> dict[str, Any]:
    if value is not None and not (isinstance(value, dict) and all(isinstance(key, str) for key in value)):
        raise ValueError(f"{excerpt(value)} is not a dict of arguments by name, such as {{'dim': 0}}")
    return value or {}


def _outs(value: Any, inputs: list[Input]) -> tuple[int, ...]:
    indexes = [index for index in _entries(value, _is_scalar) if index is not None]
    for index in indexes:
        if type(index) is not int or not 0 <= index < len(inputs):
            raise ValueError(f"{excerpt(index)} is no index of the {len(inputs)} entries of {SHAPES}")
    return tuple(sorted(set(indexes)))


def _is_size(value: Any) -> bool:
    return type(value) in (int, float) and value >= 0


def _tolerance(value: Any) -> tuple[float, float] | None:
    if value is None or value in ((), []):
        return None
    rtol, share, *rest = [*_listed(value), 0]
    if len(rest) > 1 or not (_is_size(rtol) and _is_size(share) and share <= 1):
        raise ValueError(f"{excerpt(value)} is not (rtol, share of elements allowed outside, from 0 to 1)")
    return float(rtol), float(share)


def _atol(value: Any) -> float | None:
    if value is not None and not _is_size(value):
        raise ValueError(f"{excerpt(value)} is not a number from 0 up")
    return None if value is None else float(value)
