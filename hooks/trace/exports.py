"""A trace in the forms that other tools read."""

from __future__ import annotations

import json
import math
import os
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from opscope.hooks.files import replacing
from opscope.hooks.ops.record import Record, TensorEntry
from opscope.hooks.tensors.arrays import raw_bytes
from opscope.hooks.tensors.dtypes import numpy_dtype

_ROLES = ("inputs", "outputs", "grad_outputs", "grad_inputs")
_OF_RECORD = ("step", "name", "op", "phase", "module", "file", "line")
_OF_ENTRY = ("shape", "dtype", "device", "min", "max", "mean", "norm", "nan_count", "inf_count", "producer")
_SAFETENSORS_DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}


def to_pandas(records: Iterable[Record]) -> Any:
    try:
        import pandas
    except ImportError:
        raise ImportError("to_pandas needs pandas: pip install 'opscope[pandas]'") from None
    rows = [
        [*(getattr(record, name) for name in _OF_RECORD), role, position]
        + [getattr(entry, name) for name in _OF_ENTRY]
        for record in records
        for role, position, entry in _entries(record)
    ]
    return pandas.DataFrame(rows, columns=[*_OF_RECORD, "role", "position", *_OF_ENTRY])


def to_safetensors(records: Iterable[Record], path: str | os.PathLike[str]) -> None:
    """One tensor at a time: the safetensors library wants them all in memory, and a trace may not fit."""
    entries: dict[str, TensorEntry] = {}
    for record in records:
        for role, position, entry in _entries(record):
            if entry.content_id is not None:
                key = f"{record.step}/{record.name}/{role}.{position}"
                entries[f"{key}/{record.id}" if key in entries else key] = entry
    if not entries:
        raise ValueError("the trace holds no values to export: capture with tensors=True, or --tensors")
    forms = {key: _form(entry) for key, entry in entries.items()}
    # The widest first, so that each tensor is aligned for a reader that maps the file.
    keys = sorted(entries, key=lambda key: -numpy_dtype(forms[key][0]).itemsize)
    header, end = {}, 0
    for key in keys:
        dtype, shape = forms[key]
        start, end = end, end + math.prod(shape) * numpy_dtype(dtype).itemsize
        header[key] = {"dtype": _SAFETENSORS_DTYPES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path) as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for key in keys:
            value = np.ascontiguousarray(entries[key].value)
            file.write(raw_bytes(value))


def _form(entry: TensorEntry) -> tuple[str, list[int]]:
    """A dtype that the format lacks gets a last axis: of real and imaginary parts, or of bytes."""
    if entry.dtype in _SAFETENSORS_DTYPES:
        return entry.dtype, list(entry.shape)
    if entry.dtype == "complex128":
        return "float64", [*entry.shape, 2]
    return "uint8", [*entry.shape, numpy_dtype(entry.dtype).itemsize]


def _entries(record: Record) -> Iterator[tuple[str, int, TensorEntry]]:
    for role in _ROLES:
        for position, entry in enumerate(getattr(record, role)):
            if entry is not None:
                yield role, position, entry
