"""Finds the fewest nodes of a wrong region that show its fault, the stage at which it enters, and a remedy.

Each question compiles a subgraph and judges it against its own replay, so the search keeps to a time budget.
"""

from __future__ import annotations

import bisect
import os
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

from opscope.hooks.auditing.accuracy.criteria import HIGHEST_SCORE
from opscope.hooks.auditing.judgement import Fault, Judgement
from opscope.hooks.auditing.reference.process import REFERENCE
from opscope.hooks.frameworks.graphs import Execution, Node, Subgraph, Variant
from opscope.hooks.recording.forward import describe_error

T = TypeVar("T")
_BUDGET_SECONDS = 120.0
_FEW = 12
"""Beyond this many nodes, one compilation of each kind of node alone is tried before any halving."""


class Trial(NamedTuple):
    """A subgraph that is wrong."""

    subgraph: Subgraph
    execution: Execution
    fault: Fault


@dataclass
class Diagnosis:
    """What is known so far."""

    nodes: Sequence[Node] = ()
    """The fewest that are known to show the fault."""
    smallest: Trial | None = None
    stage: str | None = None
    remedies: list[str] = field(default_factory=list)
    remark: str = ""


class _OutOfTime(Exception):
    pass


def first_line(error: Exception) -> str:
    return describe_error(error).partition("\n")[0][:200]


def judged(execution: Execution) -> Judgement:
    if execution.mismatch:
        return Judgement(HIGHEST_SCORE, fault=Fault("wrong", execution.mismatch))
    return REFERENCE.judge(execution.call, execution.got, execution.replay)


def suspects_alone(graph: Subgraph, backward: bool, tried: Collection[Hashable] = ()) -> dict[bool, int]:
    """Compiles one node of each kind, side by side, so that no other's rounding hides its fault.

    Gives the worst wrong node of the forward pass, under False, and of the backward pass, under True.
    """
    firsts: dict[Hashable, int] = {}
    for index, node in enumerate(graph.nodes):
        if node.kind is not None and node.kind not in tried:
            firsts.setdefault(node.kind, index)
    if not (chosen := list(firsts.values())):
        return {}
    apart = graph.cut(chosen, apart=True)
    faults = {each.call.backward: judged(each).fault for each in apart.run(backward)}
    return {
        phase: chosen[apart.node_of(fault.worst.role == "output", fault.worst.position)]
        for phase, fault in faults.items()
        if fault and fault.worst
    }


class Search:
    def __init__(self, backward: bool, show: Callable[[str], None]) -> None:
        """`show` is told what the search is doing."""
        self._backward, self._show = backward, show
        self._budget, self._start = _budget(), time.monotonic()
        self._compilations = 0
        self.found = Diagnosis()

    def run(self, graphs: Iterable[Subgraph], cache_remedy: str, suspect: int | None = None) -> Diagnosis:
        """With a `suspect` it tries only that node, since the region as a whole hides the fault."""
        try:
            for graph in graphs:
                self.found.nodes = self.found.nodes or graph.nodes
                if self._narrow(graph, suspect) and self.found.smallest:
                    self._find_stage(self.found.smallest.subgraph)
                    self._find_remedies(self.found.smallest.subgraph, graph if suspect is None else None)
                    return self.found
                if suspect is not None:
                    return self.found
            self.found.stage, self.found.remedies = "cache", [cache_remedy]
            self.found.remark = "the same graph is right when it is compiled afresh"
        except _OutOfTime:
            self.found.remark = (
                f"the search ran out of its {self._budget:g} s; OPSCOPE_SEARCH_SECONDS gives it more"
            )
        except Exception as error:  # The fault is known, and must not be lost to a graph that can't be cut.
            self.found.remark = f"the search ended early: {first_line(error)}"
        return self.found

    def _narrow(self, graph: Subgraph, suspect: int | None) -> bool:
        """Whether the fault shows again. `found` then has the smallest subgraph that shows it."""
        everything = list(range(count := len(graph.nodes)))
        if suspect is not None:
            return self._shows(graph, [suspect])

        def shows(chosen: list[int]) -> bool:
            return bool(_or_none(partial(self._shows, graph, chosen)))

        if count > _FEW:
            self._spend("each kind of op alone")
            suspect = (_or_none(partial(suspects_alone, graph, self._backward)) or {}).get(self._backward)
            if suspect is not None and shows([suspect]):
                return True
        if not self._shows(graph, everything):
            return False
        end = bisect.bisect_left(range(1, count), True, key=lambda end: shows(everything[:end])) + 1
        start = bisect.bisect_left(range(1, end), True, key=lambda start: not shows(everything[start:end]))
        chosen = everything[start:end]
        # Both ends are needed. Runs of what lies between them are left out, ever shorter ones.
        length = len(chosen) // 2
        while length:
            for first in reversed(range(1, len(chosen) - 1, length)):
                if shows(fewer := chosen[:first] + chosen[min(first + length, len(chosen) - 1) :]):
                    chosen = fewer
            length //= 2
        return True

    def _shows(self, graph: Subgraph, chosen: list[int]) -> bool:
        self._spend(f"{len(chosen)} of its {len(graph.nodes)} ops")
        trial = self._trial(graph.cut(chosen))
        if trial:
            self.found.smallest, self.found.nodes = trial, [graph.nodes[index] for index in chosen]
        return trial is not None

    def _trial(self, subgraph: Subgraph, variant: Variant | None = None) -> Trial | None:
        """None if the subgraph is right. Raises if it cannot be compiled or judged."""
        for execution in subgraph.run(self._backward, variant):
            if execution.call.backward == self._backward:
                judgement = judged(execution)
                if judgement.score is None:
                    raise RuntimeError(f"{judgement.reason}: {judgement.detail}")
                return Trial(subgraph, execution, judgement.fault) if judgement.fault else None
        return None

    def _find_stage(self, subgraph: Subgraph) -> None:
        for number, stage in enumerate(subgraph.stages()):
            if stage.how:
                self._spend(f"up to {stage.name}" if stage.name else "without the compiler")
                if not _or_none(partial(self._trial, subgraph, stage)):
                    continue
            self.found.stage = stage.name or None
            if not stage.name:
                self.found.remark = (
                    "the backend brings it in" if number else "it shows without the compiler too"
                )
            return

    def _find_remedies(self, small: Subgraph, whole: Subgraph | None) -> None:
        """The lines left uncompiled, and one setting. Each counts only if it mends the whole region too."""
        graphs = [small]
        if whole and len(whole.nodes) > len(small.nodes):
            graphs.append(whole.cut(range(len(whole.nodes))))
        sites = [node.site for node in self.found.nodes]
        if all(site.file for site in sites) and all(
            self._mends(each, each.uncompiled(sites)) for each in graphs
        ):
            self.found.remedies.append(small.uncompiled(sites).name)
        for remedy in small.remedies(self.found.stage):
            if all(self._mends(each, remedy) for each in graphs):
                self.found.remedies.append(remedy.name)
                return

    def _mends(self, graph: Subgraph, variant: Variant) -> bool:
        if time.monotonic() - self._start > self._budget / 2:  # The finding is worth more than its advice.
            return False
        self._spend(variant.name)
        return bool(_or_none(lambda: self._trial(graph, variant) is None))

    def _spend(self, what: str) -> None:
        if time.monotonic() - self._start >= self._budget:
            raise _OutOfTime
        self._compilations += 1
        self._show(f"searching a wrong region, compilation {self._compilations}: {what}")


def _or_none(question: Callable[[], T]) -> T | None:
    """A subgraph that cannot be compiled or judged shows nothing."""
    try:
        return question()
    except _OutOfTime:
        raise
    except Exception:
        return None


def _budget() -> float:
    text = os.environ.get("OPSCOPE_SEARCH_SECONDS", "").strip() or str(_BUDGET_SECONDS)
    if not text.replace(".", "", 1).isdecimal():
        raise ValueError(f"OPSCOPE_SEARCH_SECONDS is {text!r}; give a number of seconds")
    return float(text)
