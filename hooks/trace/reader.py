"""Reads a trace file lazily. The file may be cut short, damaged or made up: it is only ever data."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import os
import struct
import weakref
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from opscope.hooks.ops.record import Record, TensorEntry, content_id
from opscope.hooks.tensors.dtypes import numpy_dtype
from opscope.hooks.trace import format as form

_CUT = "the trace was cut short, and ends at its last whole record"
_LARGEST_FRAME = 256 << 20
"""Of those that hold no tensor. A damaged length must not fill the memory."""
_MALFORMED = (ValueError, TypeError, LookupError, OverflowError, struct.error)
_Index = tuple[list[int], list[str], list[int]]
"""Some records' offsets, names and steps."""


class TraceFile(Sequence[Record]):
    """It holds the file open for as long as it, or one of its entries, is alive."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.fspath(path)
        # Without O_NONBLOCK, a pipe that has no writer would never open.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            if not file.seekable():
                raise ValueError(
                    f"{self._path} is a pipe, and a trace is read in place. Save it to a file first."
                )
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._size = os.fstat(self._descriptor).st_size
        self.header: dict[str, Any] = {}
        self.notes: list[str] = []
        self.cut = False
        self._index_offsets: list[int] = []
        self._offsets: dict[int, Sequence[int]] = {}
        """Of the records of each index that has been read. The names would take ten times the memory."""
        self._scanned: _Index | None = None
        self._starts = [0]
        """The position of each index's first record, and then the number of records."""
        self._check_start()
        try:
            self._read_end()
        except _MALFORMED:
            self._scan()

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, position: int) -> Record:  # type: ignore[override]
        position = range(len(self))[position]
        number = bisect.bisect_right(self._starts, position) - 1
        if number not in self._offsets:
            offsets = self._index(number)[0]
            with self._reading("its index"):
                self._offsets[number] = array("q", offsets)
        offset = self._offsets[number][position - self._starts[number]]
        with self._reading(f"record {position}"):
            return form.record_from_data(self._frame(offset, form.RECORD), functools.partial(_InFile, self))

    def keys(self) -> list[tuple[str, int]]:
        """Each record's name and step."""
        indexes = map(self._index, range(len(self._starts) - 1))
        return [key for _, names, steps in indexes for key in zip(names, steps, strict=True)]

    def read_elements(self, offset: int, id: str, dtype_name: str, count: int) -> NDArray[Any]:
        with self._reading("a tensor"):
            dtype = numpy_dtype(dtype_name)
            kind, length, _ = self._head(offset)
            if kind != form.TENSOR or length != count * dtype.itemsize:
                raise ValueError("its bytes do not fit its shape")
            room = np.empty(length, np.uint8)
            done = 0
            while done < length:  # One call reads 2 GiB at most.
                got = os.preadv(self._descriptor, [room[done:].data], offset + form.HEAD.size + done)
                if not got:
                    raise ValueError("the file has shrunk since it was opened")
                done += got
            elements = room.view(dtype)
            if content_id(dtype_name, room.data) != id:
                raise ValueError("its checksum is wrong")
        elements.flags.writeable = False
        return elements

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except _MALFORMED as error:
            raise ValueError(f"{self._path} is damaged at {what}: {error}. Capture it again.") from None

    def _check_start(self) -> None:
        start = os.pread(self._descriptor, form.START.size, 0)
        if len(start) < form.START.size or not start.startswith(form.MAGIC):
            problem = "is not an opscope trace" if start else "is empty"
            raise ValueError(f"{self._path} {problem}. `opscope capture TARGET -o FILE` makes one.")
        _, version = form.START.unpack(start)
        if version != form.VERSION:
            raise ValueError(
                f"{self._path} is a trace of version {version}, and this opscope reads {form.VERSION}. "
                "Upgrade opscope."
            )

    def _read_end(self) -> None:
        tail = os.pread(self._descriptor, form.TAIL.size, max(self._size - form.TAIL.size, 0))
        offset, magic = form.TAIL.unpack(tail)
        if magic != form.MAGIC:
            raise ValueError("no end")
        end = self._frame(offset, form.END)
        form.check(end, [(dict,), (list,), (list,)])
        header, notes, indexes = end[:3]
        for index in indexes:
            form.check(index, [(int,), (int,)])
            if not 0 < index[1] < self._size:
                raise ValueError("a count of records is impossible")
        self.header, self.notes = header, [str(note) for note in notes]
        self._index_offsets = [index[0] for index in indexes]
        self._starts = [0, *itertools.accumulate(index[1] for index in indexes)]

    def _scan(self) -> None:
        """Finds the whole frames of a file that has no end. Tensors are skipped, not read."""
        offsets, names, steps = self._scanned = ([], [], [])
        offset = form.START.size
        try:
            while True:
                kind, length, _ = self._head(offset)
                if kind == form.RECORD:
                    data = self._frame(offset, kind)
                    form.check(data, [(int,), (str,), (int,), (str,), (int,)])
                    offsets.append(offset)
                    names.append("{}.{}.{}".format(*data[1:4]))
                    steps.append(data[4])
                elif kind == form.HEADER:
                    self.header = {**self._frame(offset, kind)}
                elif kind == form.NOTE:
                    self.notes.append(str(self._frame(offset, kind)))
                elif kind not in (form.TENSOR, form.INDEX):
                    break
                offset += form.HEAD.size + length
        except _MALFORMED:
            pass
        self.cut, self._starts = True, [0, len(offsets)]
        self.notes = [*(note for note in self.notes if note != _CUT), _CUT]

    def _index(self, number: int) -> _Index:
        if self._scanned:
            return self._scanned
        with self._reading("its index"):
            offsets, names, steps = self._frame(self._index_offsets[number], form.INDEX)[:3]
            count = self._starts[number + 1] - self._starts[number]
            for column, kind in ((offsets, int), (names, str), (steps, int)):
                if type(column) is not list or len(column) != count or set(map(type, column)) != {kind}:
                    raise ValueError("it does not list the records")
        return offsets, names, steps

    def _head(self, offset: int) -> tuple[bytes, int, int]:
        if not 0 <= offset < self._size:
            raise ValueError("it lies outside the file")
        kind, length, checksum = form.HEAD.unpack(os.pread(self._descriptor, form.HEAD.size, offset))
        if offset + form.HEAD.size + length > self._size:
            raise ValueError("it runs past the end of the file")
        return kind, length, checksum

    def _frame(self, offset: int, wanted: bytes) -> Any:
        kind, length, checksum = self._head(offset)
        if kind != wanted:
            raise ValueError("a frame is of the wrong kind")
        if length > _LARGEST_FRAME:
            raise ValueError(f"a frame claims more than {_LARGEST_FRAME >> 20} MiB")
        body = os.pread(self._descriptor, length, offset + form.HEAD.size)
        if xxh3_64_intdigest(body) != checksum:
            raise ValueError("its checksum is wrong")
        return form.unpack(body)


class _InFile:
    __slots__ = ("_count", "_dtype", "_file", "_offset", "id")

    def __init__(self, file: TraceFile, offset: int, id: str, entry: TensorEntry) -> None:
        if len(entry.strides) != len(entry.shape) or len(entry.shape) > 64 or min(entry.shape, default=0) < 0:
            raise ValueError("a tensor has an impossible shape")
        self._file, self._offset, self.id = file, offset, id
        self._dtype, self._count = entry.dtype, math.prod(entry.shape)

    def read(self) -> NDArray[Any]:
        return self._file.read_elements(self._offset, self.id, self._dtype, self._count)
