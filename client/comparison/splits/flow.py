"""Reads a trace, a step at a time, as the tensors that pass from one module to another.

A trace has ops and not modules' calls. A tensor leaves each module that holds its maker and not its user, and
enters each that holds its user and not its maker. Modules that the other run lacks count as their parent.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from opscope.client.comparison.distance import distance
from opscope.client.comparison.error_model import growth, is_float
from opscope.client.comparison.module_names import outward
from opscope.client.comparison.roles import read_by, traits
from opscope.hooks.ops.record import FORWARD, GRADIENT, Record, TensorEntry
from opscope.hooks.ops.traits import Part
from opscope.hooks.tensors.formats import eps_of, is_mask
from opscope.hooks.trace.trace import Trace

_MOST_SOURCES = 16
"""A cache depends on every earlier call. The latest ones stand for the rest."""


class Boundary(NamedTuple):
    way: Literal["out", "in"]
    module: str


class Stretch(NamedTuple):
    """The ops that lead to a tensor from the last boundaries that its ingredients crossed."""

    sources: tuple[Crossing, ...] = ()
    gain: float = 1.0
    rounding: float = 0.0
    """The eps of the coarsest of them."""
    is_activation: bool = False
    """False for what follows from no weight and no module's result, such as a mask or the data."""
    is_random: bool = False


@dataclass(slots=True, eq=False)
class Activation:
    entry: TensorEntry
    position: int
    """In the trace, of the last op that computed it. Views and casts do not count."""
    time: int
    """The position of its maker."""
    rank: int
    gradient: TensorEntry | None = None
    gradient_time: int = 0
    crossings: dict[Boundary, Crossing] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Crossing:
    activation: Activation
    boundary: Boundary
    stretch: Stretch
    order: int


@dataclass(slots=True)
class _Made:
    module: str | None
    """None outside any."""
    stretch: Stretch
    position: int
    time: int
    outputs: list[tuple[tuple[int, ...], float | None]]
    activations: dict[int, Activation] = field(default_factory=dict)


class Flow:
    """One step of one rank."""

    def __init__(self, trace: Trace, rank: int, places: Mapping[str, str], running: Container[str]) -> None:
        self.trace, self.rank, self._places, self._running = trace, rank, places, running
        self.crossings: dict[Boundary, list[Crossing]] = defaultdict(list)
        self.gradients: list[Record] = []
        """Of the parameters, as their optimizer saw them."""
        self.updates: list[float] = []
        """How far the optimizer moved each weight, over its norm."""
        self.reductions: list[int] = []
        """The positions of the forward pass's collectives that add."""
        self.first_choice = math.inf
        """The position at which a module first picks among values, as a router does among experts."""
        self.has_kinks = self.has_backward = False
        self._positions: dict[int, int] = {}
        self._shares: dict[tuple[str, tuple[int, ...]], int] = {}
        self._made: dict[int, _Made] = {}
        self._unused: dict[int, tuple[_Made, Sequence[TensorEntry]]] = {}
        self._last: tuple[Record, _Made] | None = None
        self._order = itertools.count()

    def place(self, record: Record) -> str | None:
        return self._places[record.module] if record.module or record.module_type else None

    def makers(self, entry: TensorEntry) -> list[tuple[int, Record]]:
        """Each with its position."""
        positions = [self._positions[id] for id in entry.producer_ids if id in self._positions]
        return [(position, self.trace[position]) for position in positions]

    def last_share(self, gradient: Record) -> tuple[int, Record] | None:
        """The last backward record that added to a parameter's gradient, with its position."""
        entry = next(filter(None, gradient.grad_inputs))
        makers = [each for each in self.makers(entry) if each[1].phase != FORWARD]
        if not makers and (position := self._shares.get((gradient.module, entry.shape))) is not None:
            return position, self.trace[position]  # Clipping, or a collective, has written to it since.
        return max(makers, key=lambda each: each[0], default=None)

    def call_of(self, record: Record) -> Record:
        position = self._positions.get(record.forward_id) if record.forward_id is not None else None
        return record if position is None else self.trace[position]

    def add(self, position: int, record: Record) -> None:
        self._positions[record.id] = position
        if record.kind == GRADIENT:
            self.gradients.append(record)
        elif record.phase != FORWARD:
            self._add_backward(position, record)
        elif not record.recomputed:
            self._add_forward(position, record)

    def finish(self) -> Flow:
        """What a module made last, and no op took, is its result."""
        self._leave(None, goes_on=False)
        for made, entries in self._unused.values():
            for entry in entries:
                self._handed(made, entry, None)
        for crossings in self.crossings.values():
            crossings.sort(key=lambda crossing: crossing.activation.time)
        self._made, self._unused = {}, {}
        return self

    def _add_forward(self, position: int, record: Record) -> None:
        module, op = self.place(record), traits(record)
        entries = (entry for entry in read_by(record) if entry and entry.producer_ids)
        taken = [(made, entry) for entry in entries if (made := self._made.get(entry.producer_ids[0]))]
        handed = [self._handed(made, entry, module) for made, entry in taken]
        self._leave(module, goes_on=any(each.is_activation for each in handed))
        for source, _ in taken:
            self._unused.pop(source.time, None)
        stretch = _continued(handed, record, in_module=module is not None)
        only_moves = len(taken) == 1 and taken[0][0].module == module and op.moves and not op.jump
        outputs = [(entry.shape, entry.norm) for entry in record.outputs]
        made = _Made(module, stretch, taken[0][0].position if only_moves else position, position, outputs)
        if self._last and self._last[0].id > record.id and self._last[1].outputs == outputs:
            # A function that ends in an op in place, such as an all-reduce, gives that op's result.
            self._made[self._last[0].id] = made
        self._made[record.id], self._last = made, (record, made)
        for n, after in record.changed.items() if self.gradients else ():
            if after.requires_grad and len(after.shape) > 1 and (moved := distance(record.inputs[n], after)):
                self.updates.append(min(moved.error, 1.0))
        self.has_kinks |= op.jump is Part.SLOPE and module is not None
        if record.kind == "collective" and "reduce" in record.op:
            self.reductions.append(position)
        if (op.ranks or op.flattens) and stretch.is_activation and module is not None:
            self.first_choice = min(self.first_choice, position)

    def _add_backward(self, position: int, record: Record) -> None:
        self.has_backward = True
        self._shares.update(((record.module, entry.shape), position) for entry in record.grad_inputs if entry)
        if record.forward_id is not None and (made := self._made.get(record.forward_id)):
            for index, activation in made.activations.items():
                if index < len(record.grad_outputs):
                    activation.gradient, activation.gradient_time = record.grad_outputs[index], position

    def _leave(self, following: str | None, *, goes_on: bool) -> None:
        """A part of the same module that follows is in the same call, unless it starts from the data."""
        if self._last:
            record, made = self._last
            is_result = _is_new(record) and not record.changed and made.stretch.is_activation
            is_inside = following is not None and made.module in [*outward(following)]
            if is_result and made.module not in (None, following) and not (is_inside and goes_on):
                self._unused[made.time] = made, record.outputs

    def _handed(self, made: _Made, entry: TensorEntry, user: str | None) -> Stretch:
        stretch = made.stretch
        if made.module == user or not _is_comparable(entry):
            return stretch
        for boundary in _boundaries(made.module, user):
            if boundary.module in self._running and (boundary.way == "out" or stretch.is_activation):
                activation = self._activation(made, entry)
                if boundary not in activation.crossings:
                    crossing = Crossing(activation, boundary, stretch, next(self._order))
                    activation.crossings[boundary] = crossing
                    self.crossings[boundary].append(crossing)
                stretch = Stretch((activation.crossings[boundary],), 1.0, eps_of(entry.dtype), True)
        return stretch

    def _activation(self, made: _Made, entry: TensorEntry) -> Activation:
        look = entry.shape, entry.norm
        index = made.outputs.index(look) if look in made.outputs else 0
        if index not in made.activations:
            made.activations[index] = Activation(entry, made.position, made.time, self.rank)
        return made.activations[index]


def flows(
    trace: Trace, rank: int, places: Mapping[str, str], running: Container[str]
) -> Iterator[tuple[int, Flow]]:
    """Each step, with its flow. `places` gives the shared module that each path counts as.

    Only the modules in `running` have boundaries. The others run no op, and so can change nothing.
    """
    latest = 0

    def step_of(item: tuple[int, Record]) -> int:
        nonlocal latest  # A backward record has the step of its forward one, which may be over.
        latest = max(latest, item[1].step)
        return latest

    for step, records in itertools.groupby(enumerate(trace), step_of):
        flow = Flow(trace, rank, places, running)
        for position, record in records:
            flow.add(position, record)
        yield step, flow.finish()


def places_of(names: Mapping[str, str], shared: Container[str]) -> dict[str, str]:
    return {path: next(each for each in outward(name) if each in shared) for path, name in names.items()}


def _boundaries(maker: str | None, user: str | None) -> list[Boundary]:
    left, entered = ([] if module is None else [*outward(module)] for module in (maker, user))
    return [
        *(Boundary("out", module) for module in left if module not in entered),
        *(Boundary("in", module) for module in reversed(entered) if module not in left),
    ]


def _continued(handed: list[Stretch], record: Record, in_module: bool) -> Stretch:
    op = traits(record)
    sources = sorted({source for each in handed for source in each.sources}, key=lambda each: each.order)
    growths = [growth(record, record, n, entry) for n, entry in enumerate(record.outputs[:1]) if entry.norm]
    active = [each for each in handed if each.is_activation]
    return Stretch(
        tuple(sources[-_MOST_SOURCES:]),
        max((each.gain for each in growths), default=1.0) * max((each.gain for each in active), default=1.0),
        max([0.0, *(each.rounding for each in growths), *(each.rounding for each in handed)]),
        not op.inspects and (bool(active) or (in_module and bool(op.engine))),
        (op.random and in_module and _is_new(record)) or any(each.is_random for each in active),
    )


def _is_new(record: Record) -> bool:
    """False for a call that gives its input back, as dropout does in inference."""
    return all(record.id in entry.producer_ids for entry in record.outputs)


def _is_comparable(entry: TensorEntry) -> bool:
    """A scalar, such as a loss, depends on how the batch was split."""
    size = math.prod(entry.shape)
    is_a_mask = is_mask(entry.min or 0) and (entry.max or 0) <= 0
    return is_float(entry) and size > 0 and bool(entry.shape) and not is_a_mask
