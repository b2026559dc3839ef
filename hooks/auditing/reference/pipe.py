"""Messages between a worker and its reference process.

They are pickles, which is safe between a process and its own child. A request's arrays bypass the pickle:
they are copied once, into memory that both sides map and that the next request uses again.
"""

from __future__ import annotations

import io
import mmap
import os
import pickle
import tempfile
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from opscope.hooks.ops.call import Array
from opscope.hooks.tensors.arrays import flatten, raw_bytes

_ALIGNMENT = 64
_GRAIN = 1 << 22
_SHARED_AT_ONCE = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)  # Half the cost of a fault per page.


class AnswerOverdue(Exception):
    """The other side is still at work."""


def new_memory() -> int:
    """A file descriptor of memory with no name, so that nothing outlives the two processes."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("opscope-audit")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Channel:
    def __init__(self, connection: int, memory: int) -> None:
        self._connection = Connection(connection)
        self._memory = memory
        self._mapped: Array = np.empty(0, np.uint8)

    def ask(self, request: object, timeout: float | None = None) -> Any:
        stream = io.BytesIO()
        pickler = _Pickler(stream)
        pickler.dump(request)
        if pickler.size > self._mapped.size:
            size = pickler.size + -pickler.size % _GRAIN
            os.ftruncate(self._memory, size)
            self._map(size)
        for offset, elements in pickler.placed.values():
            self._mapped[offset : offset + elements.nbytes] = np.frombuffer(raw_bytes(elements), np.uint8)
        self._connection.send((self._mapped.size, stream.getvalue()))
        if timeout is not None and not self._connection.poll(timeout):
            raise AnswerOverdue(f"it ran for more than {timeout:g} s")
        return self._connection.recv()

    def has_request(self) -> bool:
        return self._connection.poll()

    def take_request(self) -> Any:
        """Its arrays are valid until `answer`. Raises EOFError when the worker has gone."""
        size, data = self._connection.recv()
        if size != self._mapped.size:
            self._map(size)
        return _Unpickler(data, self._mapped).load()

    def answer(self, reply: object) -> None:
        self._connection.send(reply)

    def shrink(self) -> None:
        """Gives the memory back until the next request, and tells the other side with a request of None."""
        if self._mapped.size:
            self._map(0)
            os.ftruncate(self._memory, 0)
            self.ask(None)

    def close(self) -> None:
        self._map(0)
        self._connection.close()
        os.close(self._memory)

    def _map(self, size: int) -> None:
        memory = mmap.mmap(self._memory, size, _SHARED_AT_ONCE) if size else bytearray()
        self._mapped = np.frombuffer(memory, np.uint8)


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self.size = 0
        self.placed: dict[tuple[int, int], tuple[int, Array]] = {}
        """By address and length, so that a tensor and its views are copied once."""

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not np.ndarray or not value.size:
            return None
        strides, elements = flatten(value)
        key = elements.__array_interface__["data"][0], elements.nbytes
        if key not in self.placed:
            self.placed[key] = self.size, elements
            self.size += elements.nbytes + -elements.nbytes % _ALIGNMENT
        return value.shape, value.dtype, self.placed[key][0], strides


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, memory: Array) -> None:
        super().__init__(io.BytesIO(data))
        self._memory = memory

    def persistent_load(self, place: Any) -> Array:
        shape, dtype, offset, strides = place
        return np.ndarray(shape, dtype, self._memory, offset, strides)
