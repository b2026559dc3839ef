"""Says which module a difference between split runs is due to, and what it looks like where that is plain."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from opscope.client.comparison.module_names import outward
from opscope.client.comparison.roles import traits
from opscope.client.comparison.rows import Matrix, norms
from opscope.client.comparison.splits.backward import Flowing, Gradient
from opscope.client.comparison.splits.flow import Flow
from opscope.client.comparison.splits.forward import Check
from opscope.client.comparison.splits.parameters import combined_scale
from opscope.client.report.wording import count, listing, percent
from opscope.hooks.ops.record import Record

_PARTIAL = "a partial sum that was never reduced"
_ORIGIN = "Check that both runs have the same weights and data."
_UNSEEN = "Its inputs could not be compared: capture both runs with --tensors."


class Cause(NamedTuple):
    record: Record
    """Of the plain run."""
    module: str
    """Its common name."""
    message: str
    ranks: tuple[int, ...]
    """Of the split run: those that show it."""


class Scene(NamedTuple):
    """One step of both runs."""

    plain: Sequence[Flow]
    split: Sequence[Flow]
    labels: tuple[str, str]
    """Of the plain run and the split one: A and B, or B and A."""
    running: Container[str]
    """The modules that run ops themselves, and are not mere lists."""
    is_quantised: bool
    follows_an_update: bool

    def record(self, check: Check) -> Record:
        activation = check.crossing.activation
        return next(f for f in self.plain if f.rank == activation.rank).trace[activation.position]

    def module(self, check: Check) -> str:
        """The one whose own ops made the tensor, in one run or the other."""
        way, module = check.crossing.boundary
        parents = [*outward(module)][1:]
        return module if way == "out" else next((each for each in parents if each in self.running), "")


def is_never_reduced(scene: Scene, check: Check, user: Check | None = None) -> bool:
    """Whether a partial sum reaches `user`, or the end, with no collective on the way that adds."""
    if not check.is_partial:
        return False
    rank = next(rank for rank in check.junction.ranks if rank)
    start = rank[0].time
    flow = next(each for each in scene.split if each.rank == rank[0].rank)
    if user is None:
        return not rank[0].entry.sharding and all(position < start for position in flow.reductions)
    end = next((each[0].time for each in user.junction.ranks if each), start)
    return not any(start < position <= end for position in flow.reductions)


def forward_cause(scene: Scene, check: Check) -> Cause:
    if partial := check if check.is_partial else _unreduced_source(scene, check):
        return _partial_sum(scene, partial, None if partial is check else check)
    (plain, split), (way, module) = scene.labels, check.crossing.boundary
    what = "Its output" if way == "out" else f"What it hands to {module or 'the model'}"
    difference, ranks = _difference(scene, check)
    if lacking := _lacking_source(check):
        message = (
            f"{split} never computes some rows of its output in {plain}, so it is given other inputs, such "
            f"as other positions. The first tensor to be made from it, in "
            f"{scene.module(check) or 'the model'}, {difference}."
        )
        return Cause(scene.record(lacking), scene.module(lacking), message, ranks)
    measured = [source.error for source in check.sources if source.fit and source.status != "unchecked"]
    message = f"{what} {difference}"
    if not measured:
        message += f". {_UNSEEN if check.sources and not check.junction.has_values else _ORIGIN}"
    elif any(measured):
        message += f", though what it takes from other modules differs by {percent(max(measured))} at most."
    else:
        message += ", though what it takes from other modules is the same."
    if len(measured) > 1 and not any(source.sources for source in check.sources):
        message += " Those rows may be put together wrongly, as when a token is given another position."
    elif check.crossing.stretch.is_random:
        message += " It draws random numbers, which depend on the split: turn dropout off."
    elif scene.follows_an_update:
        message += " Its weights may have parted when they were last updated."
    elif scene.is_quantised:
        message += f" Quantisation and rounding explain {percent(check.allowed)} at most."
    return Cause(scene.record(check), scene.module(check), message, ranks)


def parameter_cause(scene: Scene, wrong: Gradient, among: Sequence[Gradient], allowed: float) -> Cause:
    split, ranks = scene.labels[1], len(scene.split)
    subject = f"The gradient of its {wrong.record.kwargs.get('parameter')}"
    if wrong.is_missing:
        message = f"{subject} is missing in {split}."
    else:
        gap = wrong.failures[0]
        message = f"{subject} differs by {percent(gap.error, estimated=gap.estimated)}."
        combined = combined_scale(wrong.whole, wrong.parts, allowed)
        if gap.scale is not None:
            message += f" In {split} it is {_times(gap.scale, ranks, _calls(scene), allowed)}."
        elif combined and abs(combined - 1) < allowed:
            message += f" In {split} it is {_PARTIAL}: the {ranks} ranks' gradients add up to it."
        elif combined and abs(combined / len(wrong.parts) - 1) < allowed:
            message += f" In {split} it was never averaged over the ranks: the mean of theirs is right."
    shown_by = tuple(gap.rank for gap in wrong.failures) or tuple(flow.rank for flow in scene.split)
    module = scene.plain[0].place(wrong.record) or ""
    return Cause(wrong.record, module, f"{message} {_extent(among)}", shown_by)


def activation_cause(
    scene: Scene, flowing: Flowing, among: Sequence[Gradient], allowed: float
) -> Cause | None:
    """None if the trace does not show what made the gradient."""
    flow, split, gradient = scene.plain[0], scene.labels[1], flowing.check.crossing.activation.gradient
    makers = [_computing(flow, record) for _, record in flow.makers(gradient)] if gradient else []
    if not makers:
        return None
    receiver = scene.module(flowing.check)
    senders = list(dict.fromkeys(flow.place(record) or "" for record in makers))
    if flowing.is_partial:
        look = f"is in {split} {_PARTIAL}"
    elif flowing.error > allowed:
        look = f"differs by {percent(flowing.error)}, apart from its scale"
    elif max(flowing.scales) - min(flowing.scales) > allowed * max(map(abs, flowing.scales)):
        factors = listing([f"{scale:.3g}" for scale in flowing.scales], most=8)
        look = (
            f"is scaled by {factors} in {split}'s {len(flowing.scales)} parts of the batch, which a mean of "
        )
        look += "means over unequal counts does"
    else:
        look = f"is in {split} {_times(flowing.scales[0], len(scene.split), 1, allowed)}"
    ranks = tuple(each.rank for each in scene.split)
    if len(senders) == 1:
        message = f"The gradient that it hands back to {receiver or 'the model'} {look}. {_extent(among)}"
        return Cause(makers[0], senders[0], message, ranks)
    names = listing([each or "the model" for each in senders])
    message = f"The gradient that it gets from {names} {look}. {_extent(among)}"
    return Cause(flow.trace[flowing.check.crossing.activation.gradient_time], receiver, message, ranks)


def lacking_rows(scene: Scene, checks: Sequence[Check]) -> str:
    """Names the last rows that only the plain run has. They may be padding, or data that was skipped."""
    for check in reversed(checks):
        if (fit := check.fit) and fit.is_lacking and fit.partners is not None:
            rows = f"{len(fit.partners) - len(fit.errors):,} of the {len(fit.partners):,} rows"
            return f"{rows} of {scene.record(check).name} in {scene.module(check) or 'the model'}"
    return ""


def _computing(flow: Flow, record: Record) -> Record:
    """The backward record whose result `record` only reshapes or casts, or else itself."""
    while traits(record).moves and record.grad_outputs and record.grad_outputs[0]:
        makers = [maker for _, maker in flow.makers(record.grad_outputs[0])]
        if len(makers) != 1 or flow.place(makers[0]) != flow.place(record) or makers[0].id >= record.id:
            break
        record = makers[0]
    return record


def _extent(gradients: Sequence[Gradient]) -> str:
    wrong = sum(each.fails for each in gradients)
    return f"The gradient is off in {wrong:,} of {count(len(gradients), 'parameter')}."


def _calls(scene: Scene) -> int:
    """How many calls of the model the split run makes for each of the plain run's."""
    for boundary, crossings in scene.plain[0].crossings.items():
        if others := scene.split[0].crossings.get(boundary):
            return len(others) // len(crossings)
    return 1


def _times(scale: float, ranks: int, calls: int, allowed: float) -> str:
    for parts, noun in ((ranks, "ranks"), (calls, "micro-batches"), (ranks * calls, "parts")):
        if parts > 1 and abs(scale / parts - 1) < min(allowed, 0.05):
            size = "twice" if parts == 2 else f"{parts} times"
            return f"{size} as large, as if summed over {parts} {noun} and not averaged"
        if parts > 1 and abs(scale * parts - 1) < min(allowed, 0.05):
            size = "half" if parts == 2 else f"1/{parts}"
            return f"{size} as large, as if divided by the {parts} {noun} once too often"
    return f"{scale:.4g} times as large"


def _unreduced_source(scene: Scene, check: Check) -> Check | None:
    """The earliest, since a partial sum stays one through a layer that is linear."""
    found = None
    while source := next((each for each in check.sources if is_never_reduced(scene, each, check)), None):
        found = check = source
    return found


def _partial_sum(scene: Scene, partial: Check, user: Check | None) -> Cause:
    (plain, split), fit = scene.labels, partial.fit
    assert fit and fit.reading
    groups = fit.reading.groups
    message = (
        f"In {split} its output is {_PARTIAL}: the tensors of {len(groups[0])} ranks add up to {plain}'s."
    )
    if user:
        where = scene.module(user) or "the model"
        message += f" It is then used as the whole in {where}, whose result differs by {percent(user.error)}."
    ranks = tuple(each[0].rank for each in partial.junction.ranks if each)
    return Cause(scene.record(partial), scene.module(partial), message, ranks)


def _lacking_source(check: Check) -> Check | None:
    """A table of positions has every row right, even where each token is given the wrong one."""

    def has_all_rows(source: Check) -> bool:
        return bool(source.fit and not source.fit.is_lacking and source.status == "agrees")

    if not any(map(has_all_rows, check.sources)):
        return None
    for source in check.sources:
        while source.sources and source.sources[0].crossing.activation is source.crossing.activation:
            source = source.sources[0]
        if source.fit and source.fit.is_lacking and not source.sources:
            return source
    return None


def _difference(scene: Scene, check: Check) -> tuple[str, tuple[int, ...]]:
    fit, junction, entry = check.fit, check.junction, check.crossing.activation.entry
    assert fit
    if fit.reading is None or fit.partners is None:
        return f"differs by {percent(fit.error, estimated=True)}", tuple(flow.rank for flow in scene.split)
    wrong = np.flatnonzero(fit.errors >= min(check.allowed, fit.peak))
    pieces = junction.pieces(fit.reading)
    numbers = np.unique(junction.piece_numbers(fit.reading, fit.partners[wrong]))
    ranks = {each.rank for number in numbers for each in pieces[number]}
    got = junction.split_rows(fit.reading)[fit.partners[wrong]]
    # A row that is this far off may have been paired with one that is not its own.
    least = "at least " if fit.reading.how == "own" and not junction.is_in_order else ""
    text = f"differs by {least}{percent(fit.error)}"
    if len(wrong) < len(fit.errors) and not fit.is_crosswise:
        first = [int(n) for n in np.unravel_index(wrong[0], entry.shape[:-1])]
        text = f"differs by {least}{percent(float(np.mean(fit.errors[wrong])))} in {len(wrong):,} of its "
        text += f"{len(fit.errors):,} rows, first at {first}"
    look = _look(scene, fit.reading.rows([entry])[wrong], got, check.allowed)
    return text + (f" ({look})" if look else ""), fit.ranks or tuple(sorted(ranks))


def _look(scene: Scene, expected: Matrix, got: Matrix, allowed: float) -> str:
    split, ranks = scene.labels[1], len(scene.split)
    gap = got.astype(np.float64) - expected
    apart, size = np.linalg.norm(gap), float(np.sum(norms(expected) ** 2))
    if np.abs(got).max() > 1e17 > np.abs(expected).max():
        return f"{split} has a NaN or Inf"
    scale = float(np.vdot(expected.astype(np.float64), got)) / (size or 1)
    if size and np.linalg.norm(got - scale * expected) < apart / 10:
        return f"in {split} it is {_times(scale, ranks, 1, allowed)}"
    if len(gap) > 3 and np.linalg.norm(gap - gap.mean(0)) < apart / 10:
        often = "on every rank before their sum" if ranks > 1 else "twice or not at all"
        return f"every row is off by the same vector, as if a bias were added {often}"
    return ""
