"""Writes a trace as it grows, in bounded memory. Whatever has been written so far is a readable trace."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from opscope.hooks.files import replacing
from opscope.hooks.ops.record import Record, StoredValue
from opscope.hooks.recording.sink import LiveCall, Sink
from opscope.hooks.tensors.arrays import raw_bytes
from opscope.hooks.trace import format as form

_INTERVAL = 0.05  # Seconds that a record may wait for company.
_MOST_WAITING = 256
_MOST_BUFFERED = 1 << 20
_PER_INDEX = 4096
_REMEMBERED = 1 << 18  # A tensor that comes back after this many others is stored again.

Write = Callable[[memoryview, int], object]
"""Takes the file's next bytes, which it may not keep, and the number of records written so far.

It is called at least every `_INTERVAL`, if only with no bytes, so it may hold some back until the next call.
"""


class _Written(NamedTuple):
    id: str
    offset: int

    def read(self) -> NDArray[Any]:
        raise LookupError("this value has gone to the trace file, and can be read from there")


class TraceWriter(Sink):
    """A context manager. It ends the file on leaving, so a file with no end is one whose process died."""

    parameter_gradients = True

    def __init__(self, write: Write, *, values: bool) -> None:
        self.values = values
        self.whole = True
        """Whether to end the file."""
        self._write = write
        self._buffer = bytearray(form.START.pack(form.MAGIC, form.VERSION))
        self._offset = len(self._buffer)
        self._count = 0
        self._waiting: list[Record] = []
        self._tensors: OrderedDict[str, int] = OrderedDict()
        self._unindexed: list[tuple[int, str, int]] = []
        self._indexes: list[tuple[int, int]] = []
        self._header: Mapping[str, Any] = {}
        self._notes: list[str] = []
        self._lock = threading.RLock()
        self._failure: BaseException | None = None
        self._closing = threading.Event()
        self._pid = os.getpid()
        self._pacer = threading.Thread(target=self._keep_pace, name="opscope-trace", daemon=True)

    def __enter__(self) -> TraceWriter:
        self._pacer.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if os.getpid() != self._pid:
            return
        self._closing.set()
        self._pacer.join()
        if self._failure is not None:
            if exception[1] is not self._failure:
                raise self._failure
            return
        self.flush()
        if self.whole:
            self._write_index()
            end = self._frame(form.END, [self._header, self._notes, self._indexes])
            self._buffer += form.TAIL.pack(end, form.MAGIC)
            self.flush()

    def describe(self, header: Mapping[str, Any]) -> None:
        with self._lock:
            self._header = dict(header)
            self._frame(form.HEADER, self._header)

    def note(self, text: str) -> None:
        with self._lock:
            self._notes.append(text)
            self._frame(form.NOTE, text)

    def keep(self, id: str, elements: NDArray[Any]) -> StoredValue:
        with self._lock:
            return _Written(id, self._place(id, lambda: elements))

    def add(self, record: Record, call: LiveCall | None) -> None:
        with self._lock:
            self._waiting.append(record)
            # The first records go one by one, so that even a job that crashes at once leaves them.
            if len(self._waiting) > min(self._count // 16, 8 if self.values else _MOST_WAITING):
                self.flush()

    def flush(self) -> None:
        with self._lock:
            waiting, self._waiting = self._waiting, []
            for record in waiting:
                offset = self._frame(form.RECORD, form.record_as_data(record, self._offset_of))
                self._count += 1
                self._unindexed.append((offset, record.name, record.step))
                if len(self._unindexed) == _PER_INDEX:
                    self._write_index()
            self._send_buffer()

    def _keep_pace(self) -> None:
        while not self._closing.wait(_INTERVAL):
            try:
                self.flush()
            except BaseException as error:  # The capture's own thread raises it when it next writes.
                self._failure = error
                return

    def _offset_of(self, stored: StoredValue) -> int:
        return stored.offset if isinstance(stored, _Written) else self._place(stored.id, stored.read)

    def _place(self, id: str, read: Callable[[], NDArray[Any]]) -> int:
        if id in self._tensors:
            self._tensors.move_to_end(id)
            return self._tensors[id]
        elements = raw_bytes(read())
        offset = self._tensors[id] = self._offset
        if len(self._tensors) > _REMEMBERED:
            self._tensors.popitem(last=False)
        self._offset += form.HEAD.size + len(elements)
        self._buffer += form.HEAD.pack(form.TENSOR, len(elements), 0)  # Its id is its checksum.
        if len(elements) < _MOST_BUFFERED // 4:
            self._buffer += elements
            if len(self._buffer) > _MOST_BUFFERED:
                self._send_buffer()
        else:
            self._send_buffer()
            self._send(elements)
        return offset

    def _frame(self, kind: bytes, content: Any) -> int:
        offset, frame = self._offset, form.frame(kind, form.pack(content))
        self._buffer += frame
        self._offset += len(frame)
        return offset

    def _write_index(self) -> None:
        if self._unindexed:
            columns = list(zip(*self._unindexed, strict=True))
            self._indexes.append((self._frame(form.INDEX, columns), len(self._unindexed)))
            self._unindexed = []

    def _send_buffer(self) -> None:
        buffer, self._buffer = self._buffer, bytearray()
        self._send(memoryview(buffer))

    def _send(self, data: memoryview) -> None:
        if self._failure is not None:
            raise self._failure
        try:
            self._write(data, self._count)
        except BaseException as error:  # Bytes are missing, so nothing may follow.
            self._failure = error
            raise


def write_trace(
    path: str | os.PathLike[str],
    records: Iterable[Record],
    header: Mapping[str, Any],
    notes: Sequence[str],
    whole: bool,
) -> None:
    """A file at `path` is replaced only once the new one is complete."""
    with replacing(path) as file, TraceWriter(lambda data, _: file.write(data), values=False) as writer:
        writer.whole = whole
        writer.describe(header)
        for note in notes:
            writer.note(note)
        for record in records:
            writer.add(record, None)
