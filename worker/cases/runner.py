"""Takes one case through its checks, in order: forward, repeats, backward, timing."""

from __future__ import annotations

import signal
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from opscope.hooks.auditing.judgement import Fault
from opscope.hooks.auditing.results import Finding
from opscope.hooks.frameworks.caller import NoBackward
from opscope.hooks.frameworks.registry import adapter, provides
from opscope.hooks.frameworks.replayer import Replayer
from opscope.hooks.ops.call import OpCall, Results
from opscope.hooks.ops.record import FORWARD
from opscope.hooks.ops.traits import UNINITIALISED, traits_of
from opscope.worker.cases.case import CUBE_MATH, NO_REFERENCE, Case, Options
from opscope.worker.cases.finding import finding_of
from opscope.worker.cases.golden import Golden
from opscope.worker.cases.kernel import Kernel
from opscope.worker.timing.subject import Subject

_TIMING_SECONDS = 0.03

Run = Callable[[OpCall], tuple[OpCall, Results]]


class _Failed(Exception):
    def __init__(self, finding: Finding, call: OpCall | None = None) -> None:
        self.finding, self.call = finding, call


class CaseRunner:
    def __init__(self, case: Case, options: Options, device: str) -> None:
        arguments = {name: value for name, value in case.attributes.items() if name != CUBE_MATH}
        cube_math, case = case.attributes.get(CUBE_MATH), replace(case, attributes=arguments)
        self._case, self._options, self._device = case, options, device
        self._kernel = Kernel(case, device)
        self._kernel.check_chip()
        judged = case.reference != NO_REFERENCE
        self._golden = Golden(case, self._kernel, options.evidence or options.explain) if judged else None
        self._notes: list[str] = [] if judged else ["unchecked: it ran, and golden_api is `disable`"]
        if cube_math is not None:
            self._notes.append(f"{CUBE_MATH} was not applied")
        self._scores: dict[str, float] = {}

    def run(self) -> dict[str, Any]:
        """The fields of a result. A failure has a `finding` in place of its message."""
        try:
            call = self._check(self._kernel.forward, self._without_dropout(self._kernel.op_call()))
            if self._options.backward and (self._scores or not self._golden):
                self._check_backward(call)
        except _Failed as failed:
            fields = {"status": "fail", "finding": failed.finding, "score": failed.finding.excess}
            lacks_call = self._options.explain and not failed.finding.evidence
            return {**fields, "call": failed.call} if lacks_call else fields
        checked = FORWARD in self._scores
        return {
            "status": "skip" if self._golden and not checked else "pass",
            "message": "; ".join(self._notes),
            "unchecked": not checked,
            "score": max(self._scores.values(), default=None),
            **(self._time() if self._options.time else {}),
        }

    def _without_dropout(self, call: OpCall) -> OpCall:
        if self._case.reference or not provides(call.framework, Replayer):
            return call
        if steady := adapter(call.framework, Replayer).without_dropout(call):
            self._notes.append("checked with its dropout off")
        return steady or call

    def _check(self, run: Run, planned: OpCall) -> OpCall:
        with time_limit(self._options.timeout):
            call, got = run(planned)
        self._judge(call, got)
        if self._options.repeat == 1 or traits_of(call.op).skip == UNINITIALISED:
            return call
        first = _bits(got)  # A copy, because a kernel may return the same buffer again.
        for number in range(2, self._options.repeat + 1):
            with time_limit(self._options.timeout):
                _, again = run(planned)
            if _bits(again) != first:
                self._judge(call, again, f"in run {number}, ")  # A wrong value says more than another one.
                message = f"run {number} gave other bits than run 1, from the same inputs and seed"
                raise _Failed(finding_of(call, got, Fault("wrong", message)))
        return call

    def _check_backward(self, call: OpCall) -> None:
        try:
            self._check(self._kernel.backward, call)
        except NoBackward as reason:
            self._notes.append(f"backward unchecked: {reason}")

    def _judge(self, call: OpCall, got: Results, when: str = "") -> None:
        if not self._golden:
            return
        judgement = self._golden.judge(call, got)
        if judgement.fault:
            raise _Failed(finding_of(call, got, judgement.fault, when), call)
        if judgement.score is not None:
            self._scores[call.phase] = judgement.score
        elif not when:
            reason = ": ".join(filter(None, (judgement.reason, judgement.detail)))
            self._notes.append(f"backward unchecked: {reason}" if call.backward else f"unchecked: {reason}")

    def _time(self) -> dict[str, float]:
        subject = Subject(self._kernel.call(self._kernel.template), self._device)
        low, median, high = statistics.quantiles(
            subject.time(None, _TIMING_SECONDS)["samples"], method="inclusive"
        )
        return {"median": median, "iqr": high - low}


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """With no handler, the alarm ends the worker even if it is stuck in a kernel."""
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _bits(results: Results) -> list[bytes | None]:
    return [
        None if array is None else array.tobytes() for array in (*results.outputs, *results.changed.values())
    ]
