"""Runs the cases of one cell until one is wrong, and sums them up."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from opscope.hooks.auditing.gaps import REFERENCE_LOST
from opscope.hooks.auditing.opinions.distribution import TOO_FEW
from opscope.hooks.auditing.trials.notation import written_out
from opscope.hooks.auditing.trials.shrinking import shrink
from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.frameworks.samples import Samples
from opscope.hooks.ops.call import OpCall
from opscope.hooks.tensors.guards import view_of
from opscope.worker.cases.case import TensorSpec
from opscope.worker.cases.values import make_storage, seed_of
from opscope.worker.sweep.case import Case
from opscope.worker.sweep.cell import FRAMEWORK, Cell, RecordedCall, Status
from opscope.worker.sweep.checker import Checker, Outcome
from opscope.worker.sweep.variations import chosen_samples, variations

_PLAIN_EXCESS = 2
"""A case is not shrunk to the very edge of its allowance, where its repro would convince nobody."""


class CellRunner:
    def __init__(self, cell: Cell, checker: Checker, shrinks: bool) -> None:
        self._cell, self._checker, self._shrinks = cell, checker, shrinks
        self._random = np.random.default_rng(seed_of(f"{cell.op} {cell.dtype}"))
        self._counts: Counter[Status] = Counter()
        self._first: dict[Status, tuple[Case, Outcome]] = {}
        self._gaps: list[str] = []
        self._is_tested = False  # A random op may pass every case with too few draws to show its law.

    def run(self) -> dict[str, Any]:
        """The fields of a result. A `wrong` one has a `finding`, and a `call` if that has no evidence."""
        if self._cell.recorded:
            for recorded in self._cell.recorded:
                self._run([Case(self._with_inputs(recorded))])
        else:
            samples = list(adapter(FRAMEWORK, Samples).calls(self._cell.op, self._cell.dtype))
            calls = chosen_samples([each for each in samples if isinstance(each, OpCall)], self._random)
            if not calls:
                self._gaps.append(next(iter(map(str, samples)), "OpInfo has no sample"))
            passed = self._run(map(Case, calls))
            self._run(variations(passed, self._checker.measure, self._random))
        return {"cases": self._counts.total(), **self._conclusion()}

    def _run(self, cases: Iterable[Case]) -> list[OpCall]:
        """Gives the calls whose forward pass was right."""
        passed = []
        for case in () if self._counts["wrong"] else cases:
            for outcome in self._checker.check(case):
                if outcome.status == "unchecked" and case.variation and REFERENCE_LOST not in outcome.reason:
                    continue  # It may be no valid call in float64.
                self._counts[outcome.status] += 1
                self._first.setdefault(outcome.status, (case, outcome))
                if outcome.status == "unchecked":
                    self._gaps.append(f"{outcome.call.phase}: {outcome.reason}")
                elif outcome.status == "pass" and not outcome.call.backward:
                    self._is_tested |= outcome.reason != TOO_FEW
                    passed.append(case.call)
            if self._counts["wrong"]:
                break
        return passed

    def _conclusion(self) -> dict[str, Any]:
        counts = self._counts
        if counts["wrong"]:
            case, outcome = self._first["wrong"]
            if self._shrinks:
                outcome = self._smallest(case, outcome)
            call = None if outcome.finding and outcome.finding.evidence else outcome.call
            return {**_described(case, outcome), "finding": outcome.finding, "call": call}
        rest = f"; {counts['pass']:,} of {counts.total():,} cases pass" if counts["pass"] else ""
        if lost := [gap for gap in self._gaps if REFERENCE_LOST in gap]:
            return {"status": "unchecked", "message": lost[0] + rest, "lost": True}
        if counts["unsupported"]:
            case, outcome = self._first["unsupported"]
            return {**_described(case, outcome), "message": f"{outcome.call.phase}: {outcome.reason}{rest}"}
        if self._gaps:
            return {"status": "unchecked", "message": self._gaps[0] + rest}
        if not self._is_tested:
            return {"status": "unchecked", "message": TOO_FEW}
        return {"status": "pass", "message": ""}

    def _smallest(self, case: Case, outcome: Outcome) -> Outcome:
        trial = replace(case, variation="shrunk", backward=outcome.call.backward)
        least = min(_excess(outcome), _PLAIN_EXCESS)

        def fails(call: OpCall) -> Outcome | None:
            wrong = (
                each for each in self._checker.check(replace(trial, call=call)) if _excess(each) >= least
            )
            return next((each for each in wrong if each.call.backward == outcome.call.backward), None)

        return shrink(case.call, outcome, fails, lambda call: self._checker.measure(call) is not None)[1]

    def _with_inputs(self, recorded: RecordedCall) -> OpCall:
        inputs = [
            view_of(make_storage(each, self._random), each.shape, each.strides, 0).copy("C")
            if isinstance(each, TensorSpec)
            else each
            for each in recorded.inputs
        ]
        return replace(recorded.call, inputs=inputs)


def _described(case: Case, outcome: Outcome) -> dict[str, Any]:
    return {"status": outcome.status, "variation": case.variation, "case": written_out(outcome.call)}


def _excess(outcome: Outcome) -> float:
    return (outcome.finding.excess or math.inf) if outcome.finding else 0
