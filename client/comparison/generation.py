"""Finds the first token that two generating runs choose differently. After it they read different texts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opscope.client.comparison.error_model import is_float
from opscope.client.comparison.operands import VISIBLE
from opscope.client.comparison.roles import common_name, traits
from opscope.client.comparison.rows import as_rows, in_order, match
from opscope.client.report.wording import percent
from opscope.hooks.ops.families import CONSTRUCTORS
from opscope.hooks.ops.record import Record
from opscope.hooks.trace.trace import Trace

_CHOOSERS = ("argmax", "max", "multinomial")
_CONSTRUCTORS = CONSTRUCTORS.split()
_SAME_CONTEXT = 0.3
"""Scores that are further apart than this are not taken for those of the same position in the same text."""


class Choices:
    """The calls at which a run picks tokens that its model then looks up. A mere prediction is none."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._sites: dict[int, tuple[str, int]] = {}
        """For the position of each pick, its file and line."""
        self._latest_picks: dict[int, int] = {}
        """For the id of each record whose result holds picked tokens, the position of the latest pick."""
        self._fed: set[int] = set()

    def see(self, position: int, record: Record) -> None:
        makers = (maker for entry in record.inputs for maker in entry.producer_ids)
        pick = max((self._latest_picks[each] for each in makers if each in self._latest_picks), default=None)
        if not record.module_type and _picks(record):
            self._sites[position], self._latest_picks[record.id] = (record.file, record.line), position
        elif pick is not None and not any(map(is_float, record.outputs)):
            self._latest_picks[record.id] = pick
        elif pick is not None and record.module_type and traits(record).gathers:
            self._fed.add(pick)
        elif self._sites and self._ends_in(record, last := next(reversed(self._sites))):
            self._latest_picks[record.id] = last

    def __iter__(self) -> Iterator[tuple[int, Record]]:
        """Those of the line that feeds the most. The last pick of a text is never fed."""
        for site, fed in Counter(self._sites[position] for position in self._fed).most_common(1):
            positions = [position for position, each in self._sites.items() if each == site]
            if 2 * fed >= len(positions):
                yield from ((position, self._trace[position]) for position in positions)

    def _ends_in(self, record: Record, pick: int) -> bool:
        """A token may leave through `item()`, and come back in a new tensor."""
        if common_name(record) not in _CONSTRUCTORS or not record.outputs or is_float(record.outputs[0]):
            return False
        token, made = self._trace[pick].outputs[-1].max, record.outputs[0]
        if made.value is not None and made.value.size:
            return bool(made.value.flat[-1] == token)
        return made.min == made.max == token


class Parting(NamedTuple):
    """The first different choice, as one run sees it."""

    position: int
    """Of its record in the trace."""
    record: Record
    number: int
    """How many times the run had chosen before."""
    row: int | None = None
    """Within the batch. With the rest, it is unknown without values."""
    tokens: tuple[int, int] | None = None
    """This run's choice, and the other's."""
    margins: tuple[float, float] | None = None
    """By how much each run's scores favour its own choice."""
    error: float | None = None
    """Between the two rows of scores."""

    @property
    def is_drawn(self) -> bool:
        return common_name(self.record) == "multinomial"

    def is_rounding(self, *, has_findings: bool) -> bool:
        """`has_findings` says that the runs were found to part before it."""
        return not (has_findings or self.is_drawn) and (self.error or 0) <= VISIBLE

    def as_json(self, *, has_findings: bool) -> dict[str, Any]:
        return {
            "choice": self.number,
            "record": self.record.name,
            "step": self.record.step,
            "row": self.row,
            "tokens": self.tokens,
            "margins": None if self.is_drawn else self.margins,
            "rounding_explains": self.is_rounding(has_findings=has_findings),
        }


def first_parting(own: Choices, other: Choices) -> Parting | None:
    picks, others = list(own), list(other)
    if not picks or not others:
        return None
    in_step = all(_tokens_shape(x) == _tokens_shape(y) for (_, x), (_, y) in zip(picks, others, strict=False))
    if all(record.inputs[0].content_id for _, record in (*picks, *others)):
        return _by_values(picks, others, in_step)
    for number, ((position, x), (_, y)) in enumerate(zip(picks, others, strict=False) if in_step else ()):
        first, second = x.outputs[-1].summary, y.outputs[-1].summary
        if first and second and (first[:4] != second[:4] or not np.allclose(first.sketch, second.sketch)):
            is_single = first.min == first.max and second.min == second.max
            return Parting(
                position, x, number, None, (int(first.min), int(second.min)) if is_single else None
            )
    return None


def sentence(parting: Parting, *, has_findings: bool) -> str:
    """`parting` is A's view."""
    record = parting.record
    text = f"choice {parting.number} ({record.name}" + (f", step {record.step}" if record.step else "")
    text += f", row {parting.row})" if parting.row else ")"
    text = f"the runs first choose differently at {text}"
    if parting.tokens:
        text += ": A takes token {} and B token {}".format(*parting.tokens)
    if parting.margins and not parting.is_drawn:
        text += ", by a margin of {:.3g} in A's logits and {:.3g} in B's".format(*parting.margins)
    if has_findings:
        cause = "Rounding does not explain it: the runs had parted before"
    elif parting.is_drawn:
        cause = "The token is drawn at random, so seed both runs alike or decode greedily"
    elif parting.is_rounding(has_findings=False):
        cause = "Rounding explains it"
    else:
        cause = f"No module was found at fault, but the logits differ by {percent(parting.error or 0)}"
    advice = "" if parting.margins else " Capture both runs with --tensors for the margin."
    return f"{text}. {cause}.{advice}"


def _by_values(
    picks: list[tuple[int, Record]], others: list[tuple[int, Record]], in_step: bool
) -> Parting | None:
    """Where the batches differ, a choice is paired with the one that was made from the nearest scores."""
    if len({record.inputs[0].shape[-1] for _, record in (*picks, *others)}) > 1:
        return None
    if in_step:
        picks, others = picks[: len(others)], others[: len(picks)]
    (scores, tokens), (other_scores, other_tokens) = _stacked(picks), _stacked(others)
    found = in_order(scores, other_scores) if in_step else match(scores, other_scores, _SAME_CONTEXT)
    differs = (tokens != other_tokens[found.partners]) & (in_step | (found.errors < _SAME_CONTEXT))
    if not differs.any():
        return None
    at = int(differs.argmax())
    starts = np.cumsum([0, *(np.prod(record.inputs[0].shape[:-1], dtype=int) for _, record in picks)])
    number = int(np.searchsorted(starts, at, "right")) - 1
    ours, theirs = scores[at], other_scores[found.partners[at]]
    x, y = int(tokens[at]), int(other_tokens[found.partners[at]])
    margins = float(ours[x] - ours[y]), float(theirs[y] - theirs[x])
    return Parting(*picks[number], number, int(at - starts[number]), (x, y), margins, float(found.errors[at]))


def _stacked(picks: list[tuple[int, Record]]) -> tuple[NDArray[Any], NDArray[Any]]:
    scores = [as_rows(np.asarray(record.inputs[0].value), -1) for _, record in picks]
    tokens = [np.ravel(np.asarray(record.outputs[-1].value)) for _, record in picks]
    return np.concatenate(scores), np.concatenate(tokens)


def _picks(record: Record) -> bool:
    """Whether it takes one index from each row of some scores."""
    if common_name(record) not in _CHOOSERS or len(record.inputs) != 1 or not record.outputs:
        return False
    scores, picked = record.inputs[0], record.outputs[-1]
    is_by_row = _tokens_shape(record) == [length for length in scores.shape[:-1] if length != 1]
    return bool(scores.shape) and is_by_row and is_float(scores) and not is_float(picked)


def _tokens_shape(record: Record) -> list[int]:
    return [length for length in record.outputs[-1].shape if length != 1]
