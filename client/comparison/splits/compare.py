"""Compares two runs step by step, by what passes between their modules and by their parameters' gradients."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from opscope.client.comparison import allowance
from opscope.client.comparison.findings import finding_at
from opscope.client.comparison.generation import Parting
from opscope.client.comparison.operands import VISIBLE
from opscope.client.comparison.result import Compared, Difference, Judged, Status
from opscope.client.comparison.run import Run
from opscope.client.comparison.splits import backward, causes
from opscope.client.comparison.splits.backward import Gradient
from opscope.client.comparison.splits.causes import Cause, Scene
from opscope.client.comparison.splits.flow import Flow, flows, places_of
from opscope.client.comparison.splits.forward import Check, Forward, Weights
from opscope.client.comparison.splits.junction import Habits
from opscope.client.report import wording
from opscope.hooks.auditing import gaps
from opscope.hooks.auditing.results import Finding, Verdict
from opscope.hooks.ops.record import FORWARD, Record
from opscope.hooks.tensors.formats import eps_of

Partings = Sequence[Sequence[Parting | None]]
"""For each rank of A and of B."""

_USUAL_UPDATE = 0.1
"""For an optimizer whose writes to the weights were not seen."""
_NO_MODULES = (
    "the forward pass, since the runs have no module in common that hands on a tensor",
    "Give a mapping for renamed modules",
)
_NO_OPTIMIZER = (
    "the parameters' gradients, since no optimizer took a step",
    "They are compared as an optimizer sees them, so capture its step too",
)


class SplitComparison:
    """The run with fewer ranks, or else A, is the plain one. Its tensors are looked for in the other."""

    def __init__(self, a: Run, b: Run, partings: Partings, compared: Compared) -> None:
        order = -1 if len(b.traces) < len(a.traces) else 1
        self._compared = compared
        self._plain, self._split = (a, b)[::order]
        ends = [[each.position if each else math.inf for each in run] for run in partings][::order]
        self._habits = Habits({}, (ends[0], ends[1]))
        self._step = _quantisation_step(a, b)
        self._weights = Weights(self._step)
        self._is_updated = False
        self._lacking = ""
        self._origin = ""
        """The first record of a finding in an earlier step, which every later step may inherit from."""
        self._paths = {name: path for path, name in a.names.items()} | {"": ""}
        shared = set(a.names.values()) & set(b.names.values())
        self._places = {run: places_of(run.names, shared) for run in (a, b)}
        self._running = {self._places[run][path] for run in (a, b) for path in run.modules}
        self._findings: dict[tuple[str, str], Finding] = {}

    def run(self, on_progress: Callable[[int, int], None]) -> None:
        plain, split = (_Steps(run, self._places[run], self._running) for run in (self._plain, self._split))
        labels = self._plain.label, self._split.label
        for step in sorted(self._plain.steps & self._split.steps):
            scene = Scene(
                plain.at(step), split.at(step), labels, self._running, bool(self._step), self._is_updated
            )
            if scene.plain and scene.split:
                self._compare_step(scene, on_progress)
        for run, other in ((self._plain, self._split), (self._split, self._plain)):
            if lone := sorted(run.steps - other.steps):
                steps = wording.listing([*map(str, lone)])
                self._compared.remarks.append((f"Only in {run.label}", f"step {steps}"))
        if not any(each.verdict.phase == FORWARD for each in self._compared.records):
            self._compared.unseen.update([_NO_MODULES])
        if self._lacking:
            self._compared.remarks.append((f"Only in {self._plain.label}", self._lacking))
        if self._step:
            self._weigh()

    def _compare_step(self, scene: Scene, on_progress: Callable[[int, int], None]) -> None:
        forward = Forward(scene.plain, scene.split, self._habits, self._weights)
        for check in forward.measure():
            on_progress(check.crossing.activation.time, len(self._plain.traces[0]))
        forward.conclude()
        origin = self._add_checks(scene, forward.checks)
        errors = (check.error for check in forward.checks if not check.fails)
        self._weights = self._weights._replace(noise=max(errors, default=self._weights.noise))
        self._compared.has_every_row = bool(forward.checks) and all(
            check.fit and not (check.fit.is_lacking or check.fit.is_crosswise) for check in forward.checks
        )
        self._lacking = self._lacking or causes.lacking_rows(scene, forward.checks)
        flow = scene.plain[0]
        if flow.gradients and math.isinf(self._habits.ends[0][flow.rank]):
            origin = self._add_gradients(scene, forward, origin)
        elif flow.has_backward and not flow.gradients:
            self._compared.unseen.update([_NO_OPTIMIZER])
        self._origin = origin

    def _add_checks(self, scene: Scene, checks: list[Check]) -> str:
        """Gives the first record with a difference so far."""
        first = self._origin
        names: dict[Check | None, str] = {}
        for check in sorted(checks, key=lambda each: each.crossing.activation.time):
            record, status = scene.record(check), check.status
            if check.later is None and not check.origin and causes.is_never_reduced(scene, check):
                status = "begins"
            if status == "begins" and not self._origin:
                names[check] = self._add_finding(causes.forward_cause(scene, check))
                first = first or names[check]
            elif status == "begins":
                status = "inherits"
            remark = names.get(check.origin, first) if status == "inherits" else ""
            if status == "unchecked":
                remark = _why_unchecked(check)
            error = check.error if status != "unchecked" else None
            is_estimate = bool(check.fit and not check.fit.reading)
            module = scene.module(check)
            self._add_record(record, module, status, error, remark, estimated=is_estimate)
            if error and self._step:
                handed = max((source.error for source in check.sources), default=0.0)
                self._compared.add_error(self._paths[module], error, handed)
        return first

    def _add_gradients(self, scene: Scene, forward: Forward, origin: str) -> str:
        kept = (record.grad_inputs[0] for flow in (*scene.plain, *scene.split) for record in flow.gradients)
        noise = max(forward.noise, *(allowance.rounding_of(eps_of(entry.dtype)) for entry in kept if entry))
        allowed = allowance.backward(noise, has_kinks=scene.plain[0].has_kinks)
        names = self._plain.names, self._split.names
        gradients = backward.gradients(scene.plain, scene.split, names, noise, allowed)
        wrong = None if origin else backward.first_wrong(gradients, allowed)
        if wrong:
            origin = self._add_finding(self._backward_cause(scene, forward, wrong, gradients, allowed))
        self._update(scene.plain[0], gradients, noise)
        for each in gradients:
            status: Status = "agrees" if each.gaps else "unchecked"
            if each.fails:
                status = "begins" if each is wrong and each.record.name == origin else "inherits"
            error = max((gap.error for gap in each.gaps), default=1.0 if each.is_missing else None)
            remark = {"inherits": origin, "unchecked": _why_unread(each)}.get(status, "")
            module = scene.plain[0].place(each.record) or ""
            is_estimate = any(gap.estimated for gap in each.gaps)
            self._add_record(each.record, module, status, error, remark, estimated=is_estimate)
        return origin

    def _update(self, flow: Flow, gradients: list[Gradient], noise: float) -> None:
        found = [(flow.place(each.record), gap) for each in gradients if not each.fails for gap in each.gaps]
        error = max((gap.error / gap.gain for _, gap in found), default=noise)
        updates = sorted(flow.updates) or [_USUAL_UPDATE]
        drift = allowance.drift(error, updates[len(updates) * 3 // 4])
        unsettled = {module or "" for module, gap in found if gap.error > VISIBLE}
        self._weights = Weights(self._step, self._weights.noise + drift, self._weights.unsettled | unsettled)
        self._is_updated = True

    def _backward_cause(
        self, scene: Scene, forward: Forward, wrong: Gradient, gradients: list[Gradient], allowed: float
    ) -> Cause:
        flowing = backward.first_wrong_activation(forward.checks, wrong.time, allowed)
        cause = flowing and causes.activation_cause(scene, flowing, gradients, allowed)
        if cause:
            self._add_record(cause.record, cause.module, "begins", None, "")
        cause = cause or causes.parameter_cause(scene, wrong, gradients, allowed)
        if any(_why_unchecked(check) == gaps.NEEDS_VALUES for check in forward.checks if not check.fit):
            return cause._replace(
                message=f"{cause.message} It may begin in the forward pass, which was not seen."
            )
        if rows := causes.lacking_rows(scene, forward.checks[-1:]):
            return cause._replace(message=f"{cause.message} {scene.labels[1]} never computes {rows}.")
        return cause

    def _add_finding(self, cause: Cause) -> str:
        """The calls of one module fold into its first. Gives that record's name."""
        path, key = self._paths[cause.module], (cause.module, cause.record.phase)
        finding = finding_at(cause.record, cause.message)
        finding = replace(finding, module=path, module_type=self._compared.module_types.get(path, ""))
        if cause.record.phase != FORWARD:  # Its tensors are one run's, and no inputs are at hand.
            finding = replace(finding, outputs=())
        if first := self._findings.get(key):
            finding = replace(
                first, repeats=(*first.repeats, self._verdict(cause.record, cause.module, None))
            )
        elif len(self._split.traces) > 1:
            finding = replace(finding, rank=cause.ranks[0], ranks=cause.ranks)
        self._findings[key] = finding
        self._compared.findings = list(self._findings.values())
        return finding.record

    def _add_record(
        self,
        record: Record,
        module: str,
        status: Status,
        error: float | None,
        remark: str,
        *,
        estimated: bool = False,
    ) -> None:
        verdict = self._verdict(record, module, error)
        difference = Difference(
            record.name, "", record.step, verdict.module, status, error, estimated=estimated
        )
        self._compared.records.append(Judged(verdict, difference, remark))

    def _verdict(self, record: Record, module: str, score: float | None) -> Verdict:
        path = self._paths[module]
        return replace(
            Verdict.at(record, score), module=path, module_type=self._compared.module_types.get(path, "")
        )

    def _weigh(self) -> None:
        compared = self._compared
        shares = compared.shares()
        compared.findings.sort(key=lambda finding: -shares.get(finding.module, 0.0))
        even = [
            each.difference.error or 0.0 for each in compared.records if each.difference.status == "agrees"
        ]
        quantised = " and ".join(
            sorted(run.label for run in (self._plain, self._split) if run.quantisation.step)
        )
        compared.notes.append(
            f"Quantisation in {quantised}, to about {2 / self._step:.0f} levels, explains an error that "
            f"grows evenly to {wording.percent(max(even, default=0.0))}. A fault that adds less than "
            f"{wording.percent(allowance.forward(0, 0, 1, self._step))} in one module can hide in it."
        )


class _Steps:
    """Reads the ranks of a run side by side."""

    def __init__(self, run: Run, places: dict[str, str], running: set[str]) -> None:
        self._ranks: list[Iterator[tuple[int, Flow]]] = [
            flows(trace, rank, places, running) for rank, trace in enumerate(run.traces)
        ]
        self._ahead: dict[int, dict[int, Flow]] = defaultdict(dict)

    def at(self, step: int) -> list[Flow]:
        for rank, steps in enumerate(self._ranks):
            if not any(rank in found for later, found in self._ahead.items() if later >= step):
                for reached, flow in itertools.islice((each for each in steps if each[0] >= step), 1):
                    self._ahead[reached][rank] = flow
        return [flow for _, flow in sorted(self._ahead.pop(step, {}).items())]


def _quantisation_step(a: Run, b: Run) -> float:
    """0 where both runs have the same quantised weights, which round alike."""
    own, other = a.quantisation, b.quantisation
    is_alike = own.step == other.step and not (own.at_run_time or other.at_run_time)
    return 0.0 if is_alike else max(own.step, other.step)


def _why_unchecked(check: Check) -> str:
    if not (check.fit or check.junction.has_values):
        return gaps.NEEDS_VALUES
    return gaps.NO_READING if check.later is None or math.isinf(check.later) else gaps.OTHER_FORM


def _why_unread(gradient: Gradient) -> str:
    if not gradient.parts:
        return gaps.NO_PARAMETER
    entries = gradient.whole, *gradient.parts.values()
    return gaps.NO_READING if all(entry.content_id for entry in entries) else gaps.NEEDS_VALUES
