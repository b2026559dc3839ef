"""Explains one finding. It says only what it saw, and hands over each thing as soon as it has seen it.

Changes are tried on the call that the program made, since that is the one to mend. The smallest call is often
only just wrong, and would be mended by chance.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from opscope.hooks.auditing.accuracy.pair import NAMES
from opscope.hooks.auditing.accuracy.precision import widened
from opscope.hooks.auditing.results import Explanation
from opscope.hooks.auditing.trials.notation import written_out
from opscope.hooks.ops.call import Array, OpCall
from opscope.hooks.ops.traits import traits_of
from opscope.worker.cases.finding import finding_of
from opscope.worker.explanation import changes
from opscope.worker.explanation.arguments import arguments, returning
from opscope.worker.explanation.changes import Change
from opscope.worker.explanation.simplifying import Simplifier
from opscope.worker.explanation.trials import OutOfTime, Trial, Trials
from opscope.worker.explanation.wrong_elements import pattern_in

_FEWEST_RUNS, _USUAL_RUNS, _MOST_RUNS = 3, 24, 200
"""Of the program's own call. The most are for a fault that has not shown yet."""
_FALSE_REMEDY, _MISSED_FAULT = 1e-6, 0.05
"""For a fault that comes and goes: the chances that a change seems to mend it, and that a trial misses it."""
_PLAIN_EXCESS = 2
"""A call that is off by this many allowances is plainly wrong, and not on the edge."""
_MOST_ROUNDS = 3
_MOST_FATAL_SHAPES = 3
_HANG_FACTOR = 20
_FIRST_RUN_SECONDS = 45
"""It may have to start the device and the reference, and compile its kernel."""


class Explainer:
    """It goes on from what is known `so_far`. `publish` is given each later state."""

    def __init__(self, so_far: Explanation, trials: Trials, publish: Callable[[Explanation], None]) -> None:
        self.explanation = so_far
        self._trials, self._publish = trials, publish
        self._call = trials.subject.call
        self._tried = {*self.explanation.goes_away_when, *self.explanation.stays_when}
        smallest = self.explanation.smallest
        start = smallest.evidence.call if smallest and smallest.evidence else self._call
        self._simplifier = Simplifier(start, self._fails, self._may_shorten)
        self._first: Trial

    def run(self, seconds: float, hang_seconds: float) -> None:
        """The time counts from the end of the first run. Each stage may go on until its share of it is up."""
        self._trials.longest = max(_FIRST_RUN_SECONDS, seconds)
        if (began := self._repeat(seconds, hang_seconds)) is None:
            return
        stages = (
            (0.4, lambda: self._try(self._changes()), ""),
            (0.65, lambda: self._simplifier.shorten(thorough=False), ""),
            (0.85, self._simplify, "Time ran out, so a smaller or plainer call may fail too."),
            (1.0, self._try_the_rest, "Time ran out before every change was tried."),
        )
        for share, stage, note in stages:
            self._trials.deadline = began + share * seconds
            try:
                stage()
            except OutOfTime:
                self._note(note)

    def _repeat(self, seconds: float, hang_seconds: float) -> float | None:
        """Runs the program's own call again and again. Gives when the first run ended, if any was wrong."""
        began, bits, wrong, runs, quickest = 0.0, set(), 0, 0, math.inf
        for runs, trial in enumerate(self._trials.runs(self._call, "the call itself"), 1):
            began = began or time.monotonic()
            quickest = min(quickest, trial.seconds)
            self._trials.longest = max(hang_seconds, min(_HANG_FACTOR * quickest, self._trials.longest))
            bits.add(trial.bits)
            if trial.fault and not wrong:
                self._first = trial
            wrong += trial.fault is not None
            spent = (time.monotonic() - began) / seconds
            enough = (runs >= _USUAL_RUNS or spent > 0.1) if wrong else (runs >= _MOST_RUNS or spent > 0.5)
            if enough and (runs >= _FEWEST_RUNS or spent > 0.5):
                break
        if self.explanation.wrong_runs and not wrong:
            self._note("The fault did not show on the new worker, so the trials ended there.")
            return None
        self._update(runs=runs, wrong_runs=wrong, same_bits=len(bits) == 1)
        if not runs:
            self._note(f"The call could not be made and judged by itself: {self._trials.problem}.")
        if not wrong:
            return None
        self._update(pattern=_pattern(self._first))
        return began

    def _changes(self) -> Iterator[Change]:
        """The likeliest first."""
        call, subject = self._call, self._trials.subject
        yield from changes.plain_layouts(call)
        yield from changes.settings(call)
        yield from changes.dtypes(call)
        if subject.function is None:
            yield from returning(call)
        if subject.has_reference:
            yield from arguments(call, subject.named)
        yield from changes.other_layouts(call)
        yield from changes.values(call)

    def _try_the_rest(self) -> None:
        self._try(changes.lengths(self._call, self.explanation.smallest_shapes, self._trials.accepts))
        self._try(self._changes())

    def _try(self, candidates: Iterable[Change]) -> None:
        for change in candidates:
            so_far = self.explanation
            if change.text in self._tried or {*change.needless_after} & {*so_far.goes_away_when}:
                continue
            mended = self._mends(change)
            self._tried.add(change.text)
            if mended:
                self._update(goes_away_when=(*so_far.goes_away_when, change.text))
            elif mended is not None:
                self._update(stays_when=(*so_far.stays_when, change.text))

    def _mends(self, change: Change) -> bool | None:
        """None if the trial does not tell: it could not be made, or it would pass with the fault in it."""
        needed, passed = self._runs_for(_FALSE_REMEDY), 0
        for trial in itertools.islice(self._trials.runs(change.call, change.text), needed):
            if trial.fault:
                return False
            if not passed and self._could_hide_the_fault(change, trial):
                return None
            passed += 1
        return passed == needed or None

    def _could_hide_the_fault(self, change: Change, trial: Trial) -> bool:
        first = self._first
        if trial.score * _PLAIN_EXCESS > first.score:  # It only slipped under its allowance.
            return True
        if change.coarser > 1 and first.score < 2 * _PLAIN_EXCESS * change.coarser:
            return True
        evidence = first.fault.evidence if first.fault else None
        return bool(evidence and _is_blank(trial.results.outputs) and not _is_blank([evidence.expected]))

    def _simplify(self) -> None:
        """Plain values let more be cut, as small indices do. What has been cut may take plainer values."""
        simplifier = self._simplifier
        try:
            simplifier.plain_memory(keeps_guards=_kind(self._first)[1] == "memory")
            simplifier.plain_values()
            for _ in range(_MOST_ROUNDS):
                if not simplifier.shorten(thorough=True):
                    break
                simplifier.plain_values()
        finally:
            self._update(own_values=self._own_values())

    def _may_shorten(self, call: OpCall) -> bool:
        """Each fatal trial costs a new process, so a kernel that dies of many shapes is left alone."""
        fatal = sum(label.startswith(call.function) for label in self._trials.fatal)
        return fatal < _MOST_FATAL_SHAPES and self._trials.accepts(call)

    def _fails(self, call: OpCall) -> OpCall | None:
        """Takes the call for the smallest so far if it shows the fault: the same one, and plainly."""
        runs = itertools.islice(self._trials.runs(call), self._runs_for(_MISSED_FAULT))
        trial = next((each for each in runs if each.fault), None)
        if not (trial and trial.fault and _kind(trial) == _kind(self._first)):
            return None
        if trial.score < min(self._first.score, _PLAIN_EXCESS):
            return None
        self._update(
            smallest=finding_of(trial.call, trial.results, trial.fault),
            smallest_shapes=tuple(array.shape for array in trial.call.inputs),
            smallest_call=written_out(trial.call),
            own_values=self._own_values(),
        )
        return trial.call

    def _own_values(self) -> tuple[str, ...]:
        inputs = len(self._call.inputs)
        return tuple(
            f"input {n}" if n < inputs else f"the gradient of output {n - inputs}"
            for n in sorted(self._simplifier.own)
        )

    def _runs_for(self, chance: float) -> int:
        """So many that the fault stays away from them all with no more than this chance."""
        rate = self.explanation.wrong_runs / (self.explanation.runs + 1)
        return math.ceil(math.log(chance) / math.log(1 - rate))

    def _note(self, text: str) -> None:
        if text:
            self._update(notes=(*self.explanation.notes, text))

    def _update(self, **fields: Any) -> None:
        self.explanation = replace(self.explanation, **fields)
        self._publish(self.explanation)


def _kind(trial: Trial) -> tuple[str, str]:
    """Of a trial's fault, and of the tensor that it shows in."""
    assert trial.fault
    return trial.fault.kind, trial.fault.worst.role if trial.fault.worst else ""


def _is_blank(arrays: Iterable[Array | None]) -> bool:
    """Whether there was nothing to get wrong: each result is zero, or is one value throughout."""
    results = [widened(array) for array in arrays if array is not None and array.size]
    return all((array == (array.flat[0] if array.size > 1 else 0)).all() for array in results)


def _pattern(trial: Trial) -> str:
    worst, evidence = (trial.fault.worst, trial.fault.evidence) if trial.fault else (None, None)
    if not (worst and evidence) or worst.role == "memory":
        return ""
    results = trial.results
    result = results.changed[worst.position] if worst.role == "changed" else results.outputs[worst.position]
    if result is None or result.shape != evidence.expected.shape:
        return ""
    got, expected = widened(result), evidence.expected
    right = (got == expected) | (abs(got * 1.0 - expected * 1.0) < evidence.allowance)
    traits = traits_of(trial.call.op)
    where = pattern_in(
        ~(right | (np.isnan(got) & np.isnan(expected))), traits.convolves or traits.per_channel
    )
    return where and f"in {NAMES[worst.role].format(worst.position)}: {where}"
