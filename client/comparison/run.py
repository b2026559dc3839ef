"""One of the two runs of a comparison: a trace for each of its ranks, and what one reading of them shows."""

from __future__ import annotations

import glob
import math
import os
import sys
from collections.abc import Iterator, Sequence

from opscope.client.comparison.generation import Choices, Parting
from opscope.client.comparison.index import Index
from opscope.client.comparison.module_names import Names
from opscope.client.comparison.quantisation import Quantisation
from opscope.client.comparison.roles import traits
from opscope.client.comparison.side import Side
from opscope.client.report import wording
from opscope.hooks.ops.record import FORWARD, Record
from opscope.hooks.ranks import rank_path
from opscope.hooks.trace.trace import Trace

Source = Trace | Sequence[Trace] | str | os.PathLike[str]


class Run:
    """Raises ValueError for a trace that can't be read, or is empty."""

    def __init__(self, label: str, source: Source) -> None:
        self.label = label
        self.notes: list[str] = []
        if isinstance(source, str | os.PathLike):
            self.name = os.fspath(source)
            self.traces = [Trace.load(path) for path in trace_files(self.name)]
            is_of_ranks = not os.path.exists(self.name)
            if not is_of_ranks and os.path.exists(first := rank_path(self.name, 0)):
                self.notes.append(f"{label} is the file {self.name}, not the ranks' files such as {first}.")
        else:
            self.name = "a trace in memory"
            self.traces = [source] if isinstance(source, Trace) else list(source)
            is_of_ranks = len(self.traces) > 1
        self._check(is_of_ranks)
        self.names: Names = {}
        """Set once both runs have been read."""
        self.modules: dict[str, str] = {}
        """The class of each module that runs an op."""
        self.steps: set[int] = set()
        self.collectives: set[str] = set()
        self.quantisation = Quantisation()
        self.choices = [Choices(trace) for trace in self.traces]
        self.indexes = [Index() for _ in self.traces]
        self._batches: dict[tuple[int, int], tuple[Record, list[int]]] = {}
        """For each rank and step, its first product of matrices, and the size of each input to that."""
        for rank, trace in enumerate(self.traces):
            for position, record in enumerate(trace):
                self._see(rank, position, record)
            self.indexes[rank].finish()

    @property
    def has_values(self) -> bool:
        return all(trace.header.get("tensors") for trace in self.traces)

    def batches_differ(self, other: Run) -> bool:
        """Whether the two hand their models the data in other portions, and not just for longer."""
        for key in self._batches.keys() & other._batches.keys():
            (first, sizes), (other_first, other_sizes) = self._batches[key], other._batches[key]
            is_comparable = self.names[first.module] == other.names[other_first.module]
            if is_comparable and any(x != y for x, y in zip(sizes, other_sizes, strict=False)):
                return True
        return False

    def side(self, rank: int, parting: Parting | None) -> Side:
        last = parting.position if parting else None
        return Side(self.label, self.traces[rank], self.indexes[rank], self.names, last)

    def module_types(self) -> dict[str, str]:
        """The header has the modules that only call others too."""
        types = self.traces[0].header.get("module_types")
        listed = {str(path): str(name) for path, name in types.items()} if isinstance(types, dict) else {}
        return self.modules | listed

    def outline(self) -> str:
        records = wording.count(sum(map(len, self.traces)), "record")
        return f"{records}, step {wording.listing([*map(str, sorted(self.steps))])}"

    def labelled(self) -> Iterator[tuple[str, Trace]]:
        for rank, trace in enumerate(self.traces):
            yield f"{self.label}'s rank {rank}" if len(self.traces) > 1 else self.label, trace

    def _check(self, is_of_ranks: bool) -> None:
        if not self.traces or not all(self.traces):
            cut = any(trace.cut for trace in self.traces)
            cause = "It was cut short" if cut else "Check the filters, and that the target ran the model"
            raise ValueError(f"{self.label} ({self.name}) is empty: it has no records to compare. {cause}.")
        ranks = [trace.header.get("rank") for trace in self.traces]
        if is_of_ranks and ranks != [*range(self.traces[0].header.get("world_size", len(ranks)))]:
            raise ValueError(
                f"{self.label} ({self.name}) has the traces of the ranks {ranks}, which are not those of "
                "one whole run. Capture every rank, and remove an earlier run's files."
            )

    def _see(self, rank: int, position: int, record: Record) -> None:
        self.indexes[rank].add(record)
        self.steps.add(record.step)
        if record.module or record.module_type:
            self.modules.setdefault(sys.intern(record.module), sys.intern(record.module_type))
        if record.phase != FORWARD:
            return
        if record.kind == "collective":
            self.collectives.add(record.op)
        self.quantisation.see(record)
        self.choices[rank].see(position, record)
        if record.module_type and record.inputs and (traits(record).engine or record.kind == "module"):
            first, sizes = self._batches.setdefault((rank, record.step), (record, []))
            if (record.module, record.op, record.line) == (first.module, first.op, first.line):
                sizes.append(math.prod(record.inputs[0].shape))


def trace_files(path: str) -> list[str]:
    """The file itself if there is one, or else those of the ranks of a capture that was given this name."""
    if os.path.exists(path) or not os.path.basename(path):
        return [path]
    before, _, after = rank_path(path, 0).rpartition("rank0")
    by_rank = {}
    for found in glob.glob(f"{glob.escape(before)}rank*{glob.escape(after)}"):
        if (number := found.removeprefix(f"{before}rank").removesuffix(after)).isdecimal():
            by_rank[int(number)] = found
    return [by_rank[rank] for rank in sorted(by_rank)] or [path]
