"""Finds one call's own gradients in an autograd graph, and adds nothing to the graph.

A call's nodes lie between the edges of its outputs and those of its inputs. What enters at the first is its
`grad_outputs`. What its nodes send along the second is its share of each input's gradient, before the
engine adds any other consumer's. A node has `next_functions`, `register_hook` and `register_prehook`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

from opscope.hooks.recording.backward import Backward

SECOND_ORDER = "a second-order gradient may have entered inside the op"


class Tap(NamedTuple):
    """Which of the call's inputs or outputs the gradient on an edge belongs to."""

    position: int
    convert: Callable[[Any], Any] | None = None
    """From the edge's gradient to the tensor's, where the edge is not the tensor's own."""


class Graph(ABC):
    """One call's view of its framework's graph and engine. It must hold no node once `watch` returns."""

    first: int
    """The sequence number of the call's first node."""
    end: int
    """One more than that of its last."""
    in_order = True
    """Whether the engine runs all the call's nodes before those of any earlier call."""

    def key(self, node: Any) -> Hashable:
        return id(node)

    @abstractmethod
    def quiet(self) -> AbstractContextManager[object]:
        """Inside it, arithmetic on gradients is not intercepted."""

    @abstractmethod
    def current_pass(self) -> Hashable:
        """Identifies the backward pass that is running on this thread."""

    @abstractmethod
    def after_pass(self, callback: Callable[[], None]) -> None:
        """Calls `callback` when the running backward pass ends."""

    def builds_graph(self) -> bool:
        """Whether the running pass is itself being differentiated."""
        return False

    def caveat(self) -> str | None:
        """Why the gradients on the call's edges may not be the call's own, when a pass has ended."""
        return None

    def visit(self, node: Any) -> None:  # noqa: B027
        """Told of each of the call's own nodes."""


Taps = list[tuple[int, Tap]]


def watch(
    graph: Graph,
    outputs: Sequence[tuple[Any, int, Tap]],
    input_at: Callable[[Any, int], Tap | None],
    backward: Backward,
) -> bool:
    """Adds the hooks that report each backward pass to `backward`. False if none can come.

    `outputs` holds a node, a slot and a tap for each output with an edge. `input_at(node, slot)` says which
    input an edge leads to.
    """
    key, first, end = graph.key, graph.first, graph.end
    nodes: dict[Hashable, Any] = {}
    entries: dict[Hashable, dict[int, Tap]] = {}
    for node, slot, tap in outputs:
        if first <= node._sequence_nr() < end:
            nodes[key(node)] = node
            entries.setdefault(key(node), {}).setdefault(slot, tap)
    if not nodes:
        return False

    hooked: list[tuple[Any, dict[int, Tap] | None, Taps, Taps]] = []
    waiting = list(nodes.values())
    for node in waiting:
        graph.visit(node)
        exits: Taps = []
        inner: Taps = []  # Edges to outputs that the call also uses itself.
        for index, (following, slot) in enumerate(node.next_functions):
            if following is None:
                continue
            following_key = key(following)
            if following_key in entries:
                if slot in entries[following_key]:
                    inner.append((index, entries[following_key][slot]))
            elif (found := input_at(following, slot)) is not None:
                exits.append((index, found))
            elif following_key not in nodes and first <= following._sequence_nr() < end:
                nodes[following_key] = following
                waiting.append(following)
        if exits or inner or key(node) in entries:
            hooked.append((node, entries.get(key(node)), exits, inner))

    if backward.repeats and len(nodes) == 1 and backward.by_position:
        _tell_repeats_apart(hooked[0][2], backward)
    watcher = _Watcher(graph, backward, len(hooked), len(nodes) > 1)
    for node, entering, exits, inner in hooked:
        if entering and backward.reads_early:
            node.register_prehook(partial(watcher.hook, _Watcher.before, entering))
            entering = None
        node.register_hook(partial(watcher.hook, _Watcher.after, entering, exits, inner))
    return True


def report_lone(
    graph: Graph,
    end: int,
    positions: Sequence[int | None],
    backward: Backward,
    sent: Sequence[Any],
    got: Sequence[Any],
) -> None:
    """The one hook that most calls need: those with one node, one output, and no input given twice.

    `positions` says which input each of the node's edges leads to. All such calls may share a `graph`.
    """
    emitter = backward.emitter
    if emitter.takes_gradients and got[0] is not None:
        if emitter.unfinished:
            _end_later_calls(emitter.unfinished, end, graph.current_pass())
        with graph.quiet():
            emitter.run_hidden(backward.report, got[0], positions, sent)


def _end_later_calls(unfinished: Iterable[_Watcher], end: int, current: Hashable) -> None:
    """The nodes behind an unused output never run, so a call may end without its last hook."""
    for other in [*unfinished]:
        if other.is_later_than(end, current):
            other.end_early()


def _tell_repeats_apart(exits: Taps, backward: Backward) -> None:
    """A lone node has an edge for each of its function's inputs, in their order."""
    merged = dict(backward.repeats)
    for position in set(merged.values()):
        positions = [position, *(later for later in merged if merged[later] == position)]
        edges = [number for number, (_, tap) in enumerate(exits) if tap.position == position]
        if len(edges) == len(positions):
            for number, own in zip(edges, positions, strict=True):
                exits[number] = (exits[number][0], exits[number][1]._replace(position=own))
                merged.pop(own, None)
    backward.repeats = merged


class _Watcher:
    """Gathers a pass's gradients from the hooks. Only they keep it alive, and it refers to no node."""

    _left = 0
    """The hooks that have yet to fire in the running pass."""
    _pass: Hashable = None
    _passes_since_graph = 0
    _shares: dict[int, Any]
    _inner: dict[int, Any]

    def __init__(self, graph: Graph, backward: Backward, hooked: int, has_inside: bool) -> None:
        self._graph, self._backward = graph, backward
        self._hooked, self._has_inside = hooked, has_inside

    def hook(self, step: Callable[..., None], *args: Any) -> None:
        emitter = self._backward.emitter
        if emitter.takes_gradients:
            self._pass_builds_graph = self._has_inside and self._graph.builds_graph()
            with self._graph.quiet():
                emitter.run_hidden(step, self, *args)

    def before(self, entering: dict[int, Tap], got: Sequence[Any]) -> None:
        self._start()
        for slot, (position, convert) in entering.items():
            gradient = got[slot]
            inner = self._inner.pop(position, None)
            if gradient is not None and gradient is not inner:
                gradient = gradient if inner is None else gradient - inner
                self._backward.take_output(position, convert(gradient) if convert else gradient, {})

    def after(
        self,
        entering: dict[int, Tap] | None,
        exits: Taps,
        inner: Taps,
        sent: Sequence[Any],
        got: Sequence[Any],
    ) -> None:
        if entering:
            self.before(entering, got)
        else:
            self._start()
        for index, (position, convert) in exits:
            if (gradient := sent[index]) is not None:
                _add(self._shares, position, convert(gradient) if convert else gradient)
        for index, (position, _) in inner:
            if sent[index] is not None:
                _add(self._inner, position, sent[index])
        self._left -= 1
        if not self._left:
            self._finish(None)

    def is_later_than(self, end: int, current: Hashable) -> bool:
        """Whether the pass `current` is past this call by the time it reaches nodes before `end`."""
        return self._pass == current and self._graph.in_order and self._graph.first >= end

    def end_early(self, error: str | None = None) -> None:
        if self._left:
            with self._graph.quiet():
                self._backward.emitter.run_hidden(self._finish, error)

    def _start(self) -> None:
        graph, unfinished = self._graph, self._backward.emitter.unfinished
        takes_several_hooks = self._hooked > 1 or self._backward.reads_early
        if takes_several_hooks or unfinished:
            current = graph.current_pass()
            if self._left and self._pass == current:
                return
            self.end_early()
            _end_later_calls(unfinished, graph.end, current)
            self._pass = current
        if takes_several_hooks:
            unfinished[self] = None
            graph.after_pass(self.end_early)
        if self._passes_since_graph or self._pass_builds_graph:
            self._passes_since_graph += 1
        self._left, self._shares, self._inner = self._hooked, {}, {}
        self._backward.start()

    def _finish(self, error: str | None) -> None:
        shares, self._left = self._shares, 0
        del self._shares, self._inner
        self._backward.emitter.unfinished.pop(self, None)
        caveat = SECOND_ORDER if self._passes_since_graph > 1 else self._graph.caveat()
        self._backward.finish(shares.items(), caveat, error, {})


def _add(sums: dict[int, Any], position: int, gradient: Any) -> None:
    sums[position] = sums[position] + gradient if position in sums else gradient


HOOKS = (report_lone, _Watcher.hook, _Watcher.end_early)
"""The functions that an autograd engine calls."""
