"""How each record of an audit is shown in the plot and the module tree."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from opscope.client.report import wording
from opscope.client.report.view import Row
from opscope.hooks.auditing.results import Finding, Outcome

_OF_CORRECT_KERNELS = ("lossy", "nonfinite")


def audit_rows(outcome: Outcome, findings: Iterable[Finding]) -> Iterator[Row]:
    kinds = {
        (record.record, record.step, rank): finding.kind
        for finding in findings
        for record, rank in wording.records_of(finding)
    }
    gaps = iter(outcome.unchecked)  # One for each verdict that has no score, in the same order.
    for verdict in outcome.verdicts:
        gap = next(gaps, None) if verdict.score is None else None
        if kind := kinds.get((verdict.record, verdict.step, verdict.rank)):
            is_correct = kind in _OF_CORRECT_KERNELS and verdict.score is not None and verdict.score <= 1
            yield Row(verdict, "finding", "the kernel is correct" if is_correct else "")
        elif verdict.score is None:
            yield Row(verdict, "unchecked", ": ".join(filter(None, (gap.reason, gap.detail))) if gap else "")
        elif verdict.share < 1:
            yield Row(verdict, "fine", f"sampled: {verdict.share:.1%} of its results were judged")
        else:
            yield Row(verdict, "fine")
