"""The records of one capture."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, overload

from opscope.hooks.ops.record import Record
from opscope.hooks.trace import exports, table
from opscope.hooks.trace.reader import TraceFile
from opscope.hooks.trace.writer import write_trace

if TYPE_CHECKING:
    from opscope.hooks.recording.recorder import Recorder


class Trace:
    """Records in execution order.

        trace["linear.0.forward"].outputs[0].norm
        trace["linear.0.backward", 2]       # in step 2; without a step, the first of that name
        [record.name for record in trace]

    `header` holds the `device`, `host`, `rank`, `versions`, `filters` and whether `tensors` were kept.
    `notes` says what could not be seen, or ran differently under capture. `cut` is true for a file that ends
    before its capture did, and `path` is the file that it was read from. After `client.capture`, `value` is
    what the function returned.
    """

    def __init__(
        self,
        records: Sequence[Record] = (),
        header: Mapping[str, Any] | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        self.header = dict(header or {})
        self.notes = list(notes)
        self.cut = False
        self.path: str | None = None
        self.value: Any = None
        self._records = records
        self._positions: dict[str | tuple[str, int], int] = {}
        self._indexed = 0

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Trace:
        """Opens a trace file. Records and values are read when they are asked for.

        Raises ValueError for a file that is no trace, or is of a later version.
        """
        file = TraceFile(path)
        trace = cls(file, file.header, file.notes)
        trace.cut, trace.path = file.cut, os.fspath(path)
        return trace

    def save(self, path: str | os.PathLike[str]) -> None:
        write_trace(path, self._records, self.header, self.notes, whole=not self.cut)

    def step(self) -> None:
        """Ends a step, as an optimizer's step does."""
        self._running().step()

    def pause(self) -> None:
        """Records nothing until `resume`. Steps are still counted."""
        self._running().pause()

    def resume(self) -> None:
        self._running().resume()

    def to_pandas(self) -> Any:
        """A DataFrame with one row per tensor of each record."""
        return exports.to_pandas(self)

    def to_safetensors(self, path: str | os.PathLike[str]) -> None:
        """Writes the kept values, under keys such as `0/linear.0.forward/outputs.0` (step/record/entry)."""
        exports.to_safetensors(self, path)

    def __len__(self) -> int:
        return len(self._records)

    def __iter__(self) -> Iterator[Record]:
        # By position, and only so far: a loop inside the capture may add records as it goes.
        return map(self._records.__getitem__, range(len(self)))

    def __contains__(self, key: object) -> bool:
        return key in self._index()

    @overload
    def __getitem__(self, key: int | str | tuple[str, int]) -> Record: ...
    @overload
    def __getitem__(self, key: slice) -> list[Record]: ...
    def __getitem__(self, key: int | str | tuple[str, int] | slice) -> Record | list[Record]:
        if isinstance(key, slice):
            return [self._records[position] for position in range(len(self))[key]]
        if not isinstance(key, str | tuple):
            return self._records[key]
        if key not in self:
            raise KeyError(self._missing(key))
        return self._records[self._index()[key]]

    def __repr__(self) -> str:
        return table.as_text(self)

    def _repr_html_(self) -> str:
        return table.as_html(self)

    def _running(self) -> Recorder:
        raise RuntimeError("this trace's capture has ended; call this inside its `with capture()` block")

    def _index(self) -> dict[str | tuple[str, int], int]:
        records = self._records
        if self._indexed < len(records):
            if isinstance(records, TraceFile):
                keys = records.keys()[self._indexed :]
            else:
                keys = [(record.name, record.step) for record in records[self._indexed :]]
            for position, key in enumerate(keys, self._indexed):
                self._positions.setdefault(key, position)
                self._positions.setdefault(key[0], position)
            self._indexed += len(keys)
        return self._positions

    def _missing(self, key: str | tuple[str, int]) -> str:
        name, where = (key, "") if isinstance(key, str) else (key[0], f" in step {key[1]}")
        close = get_close_matches(name, [each for each in self._index() if isinstance(each, str)][:5000])
        return f"the trace has no record {name}{where}" + (f"; it has {', '.join(close)}" if close else "")
