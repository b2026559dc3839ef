"""Forward inputs that wait for their backward pass: in memory up to a budget, and beyond it on disk."""

from __future__ import annotations

import tempfile
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import IO

import numpy as np

from opscope.hooks.auditing.heap import return_free_memory
from opscope.hooks.ops.call import Array
from opscope.hooks.tensors.arrays import flatten, raw_bytes

_LEAST_TRIM = 32 << 20


@dataclass(slots=True)
class _Block:
    """The bytes of a tensor, which its views and all the ops that read it share."""

    size: int
    data: Array | None
    offset: int | None = None
    """In the file, once `data` has gone there. With neither, the disk had no room."""
    users: int = 0


@dataclass(frozen=True, slots=True)
class SavedInput:
    key: Hashable
    like: Array
    """Stands for the dtype and the shape, and holds no memory."""
    strides: tuple[int, ...] | None


class SavedInputs:
    """The oldest go to disk first, since a backward pass needs them last."""

    def __init__(self, budget: int) -> None:
        self._room = budget
        self._trim_after, self._freed = max(budget // 2, _LEAST_TRIM), 0
        self._blocks: dict[Hashable, _Block] = {}
        self._in_memory: dict[Hashable, _Block] = {}
        self._file: IO[bytes] | None = None  # It has no name, so not even a kill leaves it behind.
        self._end = 0
        self._holes: dict[int, list[int]] = defaultdict(list)  # By size: each step has the sizes of the last.

    def keep(self, key: Hashable, array: Array) -> SavedInput:
        """`key` is the same for arrays with the same bytes."""
        strides, elements = flatten(array)
        if key not in self._blocks:
            data = np.frombuffer(raw_bytes(elements), np.uint8) if array.size else np.empty(0, np.uint8)
            self._blocks[key] = self._in_memory[key] = _Block(data.size, data)
            self._room -= data.size
            while self._room < 0:
                self._spill(self._in_memory.pop(next(iter(self._in_memory))))
        self._blocks[key].users += 1
        return SavedInput(key, np.broadcast_to(np.zeros((), array.dtype), array.shape), strides)

    def read(self, kept: SavedInput) -> Array:
        """Raises OSError if the disk did not take it. The array is valid until the kept is dropped."""
        block = self._blocks[kept.key]
        data = block.data
        if data is None:
            if self._file is None or block.offset is None:
                raise OSError(f"There was no room in {tempfile.gettempdir()}")
            data = (
                np.memmap(self._file, np.uint8, "r", block.offset, block.size) if block.size else np.empty(0)
            )
        return np.ndarray(kept.like.shape, kept.like.dtype, data, 0, kept.strides)

    def drop(self, kept: SavedInput) -> None:
        block = self._blocks[kept.key]
        block.users -= 1
        if block.users:
            return
        del self._blocks[kept.key]
        if self._in_memory.pop(kept.key, None):
            self._free(block.size)
        elif block.offset is not None:
            self._holes[block.size].append(block.offset)
        if self._file and len(self._blocks) == len(self._in_memory):
            self.close()

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file, self._end = None, 0
        self._holes.clear()

    def _free(self, size: int) -> None:
        """Copies lie between the program's own tensors, so the holes that they leave would add up."""
        self._room += size
        self._freed += size
        if self._freed > self._trim_after:
            self._freed = 0
            return_free_memory()

    def _spill(self, block: _Block) -> None:
        assert block.data is not None
        unwritten, block.data = block.data.data, None
        self._free(block.size)
        holes = self._holes[block.size]
        offset = holes.pop() if holes else self._end
        try:
            self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            self._file.seek(offset)
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        except OSError:
            return
        block.offset, self._end = offset, max(self._end, offset + block.size)
