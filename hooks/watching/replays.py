"""Audits the replay of a step, and works out from it where a NaN or Inf came from."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from opscope.hooks.auditing.diagnostics.nonfinite_origin import is_overflow
from opscope.hooks.auditing.engine import accelerator_among, auditing
from opscope.hooks.auditing.findings_log import OutcomeBuilder
from opscope.hooks.auditing.reference.process import REFERENCE
from opscope.hooks.auditing.results import Finding, Outcome
from opscope.hooks.frameworks.training import Entry, NoReplay, Step, Surround
from opscope.hooks.ops.record import BACKWARD, FORWARD
from opscope.hooks.recording.filters import Filters
from opscope.hooks.watching.log import UNEXPLAINED, finding_at, in_step, is_explanation

_NOT_AGAIN = (
    "a replay from the same batch, weights and random state did not show it again. So it depends on "
    "something else: a kernel that is not deterministic, faulty hardware, or state that the step changed"
)
_NO_OP = (
    "a replay showed it again, but no op that the audit sees made it. A hook or a kernel outside may have"
)
_OTHER_RANK = "a replay shows no op on this rank that made it"


class Replayed(NamedTuple):
    audit: Outcome
    shown: bool
    """Whether the NaN or Inf came again."""
    failure: str
    """Why it did not run to its end, if it did not."""


class Replays:
    def __init__(self, references: Mapping[str, Callable[..., Any]], quick: bool) -> None:
        self._references, self._quick = references, quick

    def audited(self, run: Callable[[Surround], bool], step: int) -> Replayed:
        REFERENCE.warm_up()  # It starts while the replay is prepared.
        builder, shown, failure = OutcomeBuilder(), False, ""

        @contextlib.contextmanager
        def surround() -> Iterator[None]:
            with auditing(builder.apply, Filters(), self._references, quick=self._quick) as audit:
                yield
            builder.outcome.device = accelerator_among(audit.devices)

        try:
            shown = run(surround)
        except Exception as error:  # Nothing that goes wrong here may end a long run.
            failure = str(error) if isinstance(error, NoReplay) else f"{type(error).__name__}: {error}"
        return Replayed(in_step(builder.finish(), step), shown, failure.partition("\n")[0])

    def explain(self, step: Step) -> Outcome:
        """It always has a finding on the step's NaN or Inf, if only to say that its op is unknown."""
        if entry := step.spoiled():
            return self.explain_write(entry)
        replayed = self.audited(partial(step.replay, eager=True), step.number)
        if step.compiled and not replayed.shown and not step.sharded:  # The compiler may have made it.
            compiled = self.audited(step.replay, step.number)
            replayed = compiled if compiled.shown else replayed
        audit = replayed.audit
        audit.findings.sort(key=lambda each: each.kind == "lossy")  # What has stopped the run comes first.
        if step.scale is not None and not math.isfinite(step.loss or 0):
            audit.findings = [each for each in audit.findings if not _is_the_scalers(each)]
        if (replayed.shown or step.sharded) and any(map(is_explanation, audit.findings)):
            return audit
        if replayed.shown and (entry := step.given()):
            finding = finding_at(entry, FORWARD)
        else:
            message = f"{step.nonfinite}, and {_why_unexplained(replayed, step)}"
            finding = finding_at(Entry(UNEXPLAINED, step.number, step.site, message), BACKWARD)
        return replace(audit, findings=[finding, *audit.findings])

    def explain_write(self, entry: Entry) -> Outcome:
        finding = finding_at(entry, FORWARD)
        if entry.repeat:
            audit, shown, _ = self.audited(entry.repeat, entry.step)
            if shown and (op := next(filter(is_explanation, audit.findings), None)):
                message = f"{entry.message}. In a repeat of the update, {op.message}"
                named = replace(op, message=message, module=finding.module, module_type=finding.module_type)
                return replace(audit, findings=[named])
        return Outcome([finding])


def _is_the_scalers(finding: Finding) -> bool:
    return (
        finding.kind == "nonfinite"
        and finding.phase == BACKWARD
        and bool(finding.worst and is_overflow(finding.worst))
    )


def _why_unexplained(replayed: Replayed, step: Step) -> str:
    if replayed.failure:
        return f"the step could not be replayed: {replayed.failure}"
    return _OTHER_RANK if step.sharded else _NO_OP if replayed.shown else _NOT_AGAIN
